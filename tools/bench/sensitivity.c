/* Usage: bench-sensitivity [--invariant] MODEL...
 *
 * How small a corruption the audit classes as a bug. One element in every row of every tap is moved
 * by a share of its row's RMS, between the op and the audit. For each op, this prints the smallest
 * share from which on every such element was convicted, as a table in Markdown. */
#include "base/random.h"
#include "engine/engine.h"

#include <stdio.h>

enum { N_TOKENS = 48, N_SHARES = 25, N_SETUPS = 2 };

/* The recorder is the last to see a tap before the audit does, and shows where it lies. */
static dc_fingerprint_args latest;
static const dc_ops *sound_ops;

static void remember(dc_device *device, const dc_fingerprint_args *args)
{
    latest = *args;
    sound_ops->fingerprint(device, args);
}

typedef struct {
    const dc_model *model;
    dc_engine_settings settings;
    double share;
    dc_random random;
    long n_corrupted[DC_N_OPS];
} experiment;

static bool corrupt(void *context, int index)
{
    experiment *e = context;
    const dc_tap *tap = &e->model->graph.taps.at[index];
    if (tap->width == 1 || tap->roles & (DC_ROLE_ROUTING | DC_ROLE_SAMPLER)) return false;
    dc_sharding sharding = dc_sharding_of(e->settings.tp, dc_engine_numerics(&e->settings));
    for (size_t r = 0; r < (size_t)latest.rows; r++) {
        float *row = (float *)latest.x + r * latest.stride;
        double squares = 0;
        for (int i = 0; i < latest.width; i++)
            squares += (double)row[i] * row[i];
        float *victim = &row[dc_random_int(&e->random, 0, latest.width - 1)];
        *victim =
            dc_round((float)(*victim + e->share * sqrt(squares / latest.width)), e->settings.dtype);
    }
    e->n_corrupted[dc_shard_of(&sharding, tap, 0).summed ? DC_OP_ALLREDUCE : tap->op] +=
        latest.rows;
    return false;
}

static int the_only_request(void *context, const dc_sequence *sequence, int position)
{
    return 0;
}

static void ignore(void *context, const dc_op_dump *exhibit)
{
}

/* Sets missed[op] if an element of that op escaped, and met[op] if any was corrupted. */
static dc_status run(bool *missed, bool *met, experiment *e, dc_error *err)
{
    dc_audit_options audit = { { 1, 1, 1 }, ~0U, { -1 }, the_only_request, ignore };
    dc_engine_options options = { e->settings, N_TOKENS, N_TOKENS + 1,
                                  .observer = { corrupt, NULL, e }, &audit };
    dc_engine *engine;
    DC_TRY(dc_engine_new(&engine, e->model, &options, err));
    dc_device *device = dc_engine_placement(engine)->devices.at[0];
    dc_ops ops = *(sound_ops = device->ops);
    ops.fingerprint = remember;
    device->ops = &ops;

    int ids[N_TOKENS];
    for (int i = 0; i < N_TOKENS; i++)
        ids[i] = dc_random_int(&e->random, 0, e->model->config.vocab - 1);
    dc_sequence *sequence =
        dc_sequence_new(0, &(dc_ints){ ids, N_TOKENS }, &(dc_generate){ .max_tokens = 1 });
    dc_engine_submit(engine, sequence);
    dc_status st = dc_engine_step(engine, err);
    for (int op = 0; op < DC_N_OPS; op++) {
        missed[op] |= dc_auditor_stats(dc_engine_auditor(engine))->violations[op].n_elements <
                      e->n_corrupted[op];
        met[op] |= e->n_corrupted[op] > 0;
    }
    device->ops = sound_ops;
    dc_engine_free(engine);
    dc_sequence_free(sequence);
    return st;
}

/* 1, 0.5, 0.2, 0.1 ... */
static double share_at(int step)
{
    static const double digits[] = { 1, 0.5, 0.2 };
    int decade = step / 3;
    return digits[step % 3] * pow(10, -decade);
}

static dc_status measure(double *smallest, dc_model *const *models, dc_engine_settings settings,
                         dc_error *err)
{
    bool missed[DC_N_OPS] = { 0 }, met[DC_N_OPS] = { 0 };
    for (int step = 0; step < N_SHARES; step++) {
        for (dc_model *const *model = models; *model; model++)
            DC_TRY(run(missed, met, &(experiment){ *model, settings, share_at(step), { 1 } }, err));
        bool is_open = false;
        for (int op = 0; op < DC_N_OPS; op++) {
            if (met[op] && (!missed[op] || step == 0))
                smallest[op] = missed[op] ? INFINITY : share_at(step);
            is_open |= met[op] && !missed[op];
        }
        if (!is_open) break;
    }
    return DC_OK;
}

static void print_table(double smallest[N_SETUPS * 3][DC_N_OPS])
{
    puts("| Op | fp32 | fp16 | bf16 | tuned fp32 | tuned fp16 | tuned bf16 "
         "|\n|---|---|---|---|---|---|---|");
    for (int op = 0; op < DC_OP_SCORES; op++) {
        printf("| %s |", dc_op_names[op]);
        for (int column = 0; column < N_SETUPS * 3; column++)
            if (smallest[column][op] > 0)
                printf(" %g%% |", 100 * smallest[column][op]);
            else
                printf(" |");
        puts("");
    }
}

int main(int argc, char **argv)
{
    dc_model **models = dc_alloc(argc, sizeof(dc_model *));
    dc_error err = { "usage: bench-sensitivity [--invariant] MODEL..." };
    int skips_tuned = dc_streq(argv[1], "--invariant");
    dc_status st = argc > 1 + skips_tuned ? DC_OK : DC_ERROR;
    for (int i = 1 + skips_tuned; i < argc && st == DC_OK; i++)
        st = dc_model_open(&models[i - 1 - skips_tuned], argv[i], &err);
    double smallest[N_SETUPS * 3][DC_N_OPS] = { { 0 } };
    for (int column = 0; column < (N_SETUPS - skips_tuned) * 3 && st == DC_OK; column++) {
        int is_tuned = column / 3;
        dc_engine_settings settings = { .backend = DC_BACKEND_CPU,
                                        .dtype = column % 3,
                                        .tuned = is_tuned,
                                        .batch = 1,
                                        .tp = is_tuned ? 8 : 1,
                                        .timeout = 900 };
        st = measure(smallest[column], models, settings, &err);
    }
    if (st == DC_OK)
        print_table(smallest);
    else
        fprintf(stderr, "%s\n", err.message);
    for (int i = 0; i < argc; i++)
        dc_model_free(models[i]);
    free(models);
    return st == DC_OK ? 0 : 2;
}
