#include "engine/exec/tuning.h"

#include "base/clock.h"
#include "base/random.h"
#include "engine/exec/ranks.h"
#include "kernels/mpi/share.h"

enum { N_TRIES = 3, MOST_ROWS = 128 };

typedef struct {
    dc_pass *pass;
    const dc_tuning_source *source;
    dc_random script;
} tuner;

/* Ranks that compute the same columns must agree on them, so those keep the usual tactic: the
 * router, and K and V where a head has several holders. */
static bool is_tunable(const dc_pass *p, const dc_rank *rank, int tap)
{
    const dc_rank_tap *w = &rank->taps[tap];
    bool has_copies = w->shard.replicated && !w->shard.summed;
    for (int r = 0; r < p->sharding.n_ranks && !w->shard.replicated; r++)
        has_copies |=
            p->ranks[r].taps[tap].shard.held.count != p->ranks[r].taps[tap].shard.owned.count;
    return p->graph->taps.at[tap].op == DC_OP_MATMUL && w->matrix.k && w->shard.held.count &&
           !has_copies;
}

static double time_once(tuner *t, dc_device *device, dc_matmul_args args, dc_tactic tactic)
{
    dc_plan plan = dc_plan_matmul_by(tactic, t->pass->numerics, args.rows, args.w.k);
    dc_error kept_by_the_device;
    double start = dc_seconds();
    dc_device_matmul(device, args, &plan, tactic == DC_BY_VENDOR);
    dc_device_wait(device, &kept_by_the_device);
    return t->source->script ? dc_random_int(&t->script, 900, 1100) : dc_seconds() - start;
}

/* The tactic with the best single time, for a typical step of each class. */
static json_t *time_tactics(tuner *t, dc_device *device, const dc_rank_tap *w, bool with_vendor)
{
    static const int typical_rows[DC_N_ROW_CLASSES] = { 1, 16, MOST_ROWS };
    size_t x_size = sizeof(float) * MOST_ROWS * w->matrix.k;
    float *x = dc_device_alloc(device, x_size),
          *out = dc_device_alloc(device, sizeof(float) * MOST_ROWS * w->shard.held.count);
    dc_device_fill(device, x, 0, x_size);
    json_t *choices = json_object();
    for (int class = 0; class < DC_N_ROW_CLASSES; class ++) {
        dc_matmul_args args = { out,
                                x,
                                .w = w->matrix,
                                .rows = typical_rows[class],
                                .first = w->first,
                                .n = w->shard.held.count };
        int n_tactics = with_vendor ? DC_N_TACTICS : DC_BY_VENDOR, best = 0;
        double least = INFINITY;
        for (int i = 0; i < N_TRIES * n_tactics; i++) {
            double seconds = time_once(t, device, args, i % n_tactics);
            if (seconds < least) best = i % n_tactics;
            least = DC_MIN(least, seconds);
        }
        json_object_set_new(choices, dc_row_class_names[class], json_string(dc_tactic_names[best]));
    }
    dc_device_release(device, x);
    dc_device_release(device, out);
    return choices;
}

/* `table` is the rank's part of the file. Layers of one shape share an entry. */
static dc_status tune_rank(tuner *t, dc_rank *rank, json_t *table, dc_error *err)
{
    for (int tap = 0; tap < t->pass->graph->taps.n; tap++) {
        if (!is_tunable(t->pass, rank, tap)) continue;
        dc_rank_tap *w = &rank->taps[tap];
        bool is_routed = dc_tap_is_routed(&t->pass->graph->taps.at[tap]),
             with_vendor = t->pass->vendor_matmul && !is_routed;
        char shape[64];
        snprintf(shape, sizeof shape, "%sn=%d k=%d", is_routed ? "expert " : "",
                 w->shard.held.count, w->matrix.k);
        if (!t->source->imported && !json_object_get(table, shape))
            json_object_set_new(table, shape, time_tactics(t, rank->device, w, with_vendor));
        for (int class = 0; class < DC_N_ROW_CLASSES; class ++) {
            int tactic = dc_name_index(dc_tactic_names, dc_json_string(dc_json_at(table, shape),
                                                                       dc_row_class_names[class]));
            if (tactic < 0 || (tactic == DC_BY_VENDOR && !with_vendor))
                return dc_fail(err,
                               "the tuning file has no usable tactic for rank %d, %s and %s rows",
                               rank->index, shape, dc_row_class_names[class]);
            w->tactics[class] = tactic;
        }
        w->has_tactics = true;
    }
    return DC_OK;
}

static dc_status check_import(const json_t *file, const json_t *own, dc_error *err)
{
    static const char *const keys[] = { "device", "kernels", "library", "dtype" };
    if (!dc_streq(dc_json_string(file, "detcheck"), "tuning") || dc_json_int(file, "format") < 1)
        return dc_fail(err, "what engine.tuning.import names is not a tuning file");
    if (dc_json_int(file, "format") > DC_TUNING_FORMAT)
        return dc_fail(err, "the tuning file has a newer format than this detcheck reads");
    for (int i = 0; i < DC_COUNT(keys); i++)
        if (!dc_streq(dc_json_string(file, keys[i]), dc_json_string(own, keys[i])))
            return dc_fail(err, "the tuning file was made with the %s '%s', and this run has '%s'",
                           keys[i], dc_json_string(file, keys[i]), dc_json_string(own, keys[i]));
    size_t n_given = json_array_size(dc_json_at(file, "ranks")),
           n_ranks = json_array_size(dc_json_at(own, "ranks"));
    return n_given == n_ranks ? DC_OK
                              : dc_fail(err, "the tuning file has %zu rank%s, and this run has %zu",
                                        n_given, dc_plural((long long)n_given), n_ranks);
}

dc_status dc_tune(json_t **out, dc_pass *p, const dc_tuning_source *source, dc_error *err)
{
    const dc_world *world = p->comm->world;
    int first = p->comm->own.first;
    const dc_device *device = p->ranks[first].device;
    json_t *ranks = json_array();
    for (int r = 0; r < p->sharding.n_ranks; r++)
        json_array_append_new(ranks, json_object());
    dc_tensor_cores family = p->numerics.tensor_cores;
    json_t *kernels = family ? json_sprintf("%s, with %s tensor cores", device->kernels,
                                            dc_tensor_cores_names[family])
                             : json_string(device->kernels);
    *out = json_pack("{ss si so so ss ss so}", "detcheck", "tuning", "format", DC_TUNING_FORMAT,
                     "device", dc_json_from_string(device->name), "kernels", kernels, "library",
                     p->vendor_matmul ? device->vendor : "none", "dtype",
                     dc_dtype_names[p->numerics.dtype], "ranks", ranks);
    if (world) *out = dc_share_json(world, 0, *out); /* the file names the device of rank 0 */
    if (source->imported) {
        DC_TRY(check_import(source->imported, *out, err));
        json_object_update(*out, source->imported);
    }
    tuner t = { p, source, { dc_random_at(source->script, first) } };
    ranks = dc_json_at(*out, "ranks");
    EACH_RANK (rank, p)
        DC_TRY(tune_rank(&t, rank, json_array_get(ranks, rank->index), err));
    if (world)
        json_object_set_new(*out, "ranks",
                            dc_share_all_json(world, json_incref(json_array_get(ranks, first))));
    return p->comm->calls->wait(p->comm, err);
}
