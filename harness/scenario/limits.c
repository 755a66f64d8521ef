#include "harness/scenario/limits.h"

#include <math.h>

const dc_stat_spec dc_stat_specs[DC_N_STATS] = {
    [DC_STAT_MEAN] = { "mean" },
    [DC_STAT_MEAN_ABS] = { "mean_abs", .logged = { { "TRL", "sampling_logp_difference/mean" } } },
    [DC_STAT_MAX_ABS] = { "max_abs", .logged = { { "TRL", "sampling_logp_difference/max" } } },
    [DC_STAT_K1] = { "k1", .logged = { { "verl", "rollout_corr/kl" }, { "OpenRLHF", "vllm_kl" } } },
    [DC_STAT_K3] = { "k3", .logged = { { "verl", "k3_kl" }, { "NeMo-RL", "gen_kl_error" } } },
    [DC_STAT_MULT_ERROR] = { "mult_error", 1,
                             .logged = { { "NeMo-RL", "token_mult_prob_error" } } },
    [DC_STAT_PROB_GAP] = { "prob_gap", .logged = { { "verl", "rollout_probs_diff_mean" } } },
    [DC_STAT_CHI2_TOKEN] = { "chi2_token" },
    [DC_STAT_CHI2_SEQ] = { "chi2_seq" },
    [DC_STAT_ESS] = { "ess", 1, .is_floor = true },
    [DC_STAT_PEARSON] = { "pearson", 1, .is_floor = true },
};

static dc_status find_stat(int *out, const char *name, dc_error *err)
{
    const char *names[DC_N_STATS + 1] = { 0 };
    for (*out = 0; *out < DC_N_STATS; ++*out) {
        const dc_stat_spec *spec = &dc_stat_specs[*out];
        if (dc_streq(name, spec->name) || dc_streq(name, spec->logged[0].name) ||
            dc_streq(name, spec->logged[1].name))
            return DC_OK;
        names[*out] = spec->name;
    }
    char *all = dc_name_list(names);
    dc_error_set(err, "there is no statistic '%.60s' to limit; choose %s", name, all);
    free(all);
    return DC_ERROR;
}

dc_status dc_limits_set(dc_limits *limits, const char *name, const char *value, dc_error *err)
{
    int stat;
    DC_TRY(find_stat(&stat, name, err));
    const dc_stat_spec *spec = &dc_stat_specs[stat];
    char *rest;
    double limit = strtod(value, &rest);
    if (rest == value || *rest || !isfinite(limit))
        return dc_fail(err, "the limit of %s must be a number, not '%.60s'", name, value);
    if (spec->is_floor ? limit > spec->ideal : limit < spec->ideal)
        return dc_fail(err, "%s is %g when there is no gap, so its limit cannot be %s that", name,
                       spec->ideal, spec->is_floor ? "above" : "below");
    if (limits->given & 1U << stat) return dc_fail(err, "%s has two limits", spec->name);
    limits->given |= 1U << stat;
    limits->at[stat] = limit;
    return DC_OK;
}

dc_status dc_limits_read(dc_limits *limits, const dc_node *map, dc_error *err)
{
    if (map && map->kind != DC_NODE_MAP)
        return dc_node_fail(err, map, "limits must be a mapping, such as {k3: 1e-3}");
    for (int i = 0; map && i < map->keys.n; i++)
        if (!dc_node_is_null(map->items.at[i]) &&
            dc_limits_set(limits, map->keys.at[i]->text, map->items.at[i]->text, err) != DC_OK)
            return dc_node_fail(err, map->keys.at[i], "%s", err->message);
    return DC_OK;
}

bool dc_limit_holds(const dc_limits *limits, dc_stat stat, double value)
{
    return dc_stat_specs[stat].is_floor ? value >= limits->at[stat]
                                        : fabs(value) <= limits->at[stat];
}
