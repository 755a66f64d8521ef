/* Times the engine. Usage: bench-engine MODEL [KEY=VALUE]...  (engine keys, and record=off)
 * MODEL may be random:LAYERS/DIVISOR, the model of random_llama.h.
 *
 * Each line of standard input, "SEQUENCES PROMPT_TOKENS NEW_TOKENS", is answered with the seconds
 * that the prefill took and the seconds of all later steps, so that a caller can take turns between
 * this and a peer. */
#include "base/clock.h"
#include "base/random.h"
#include "harness/scenario/settings.h"
#include "tools/bench/random_llama.h"

#include <string.h>

enum { MAX_SEQUENCES = 32, MAX_TOKENS = 8192, MAX_POSITIONS = 2048 };

static dc_status configure(dc_engine_options *options, char **arguments, dc_error *err)
{
    dc_settings settings = dc_settings_default();
    settings.engine.dtype = DC_BF16;
    settings.engine.batch = MAX_SEQUENCES;
    for (; *arguments; arguments++) {
        char *value = strchr(*arguments, '=');
        if (value) *value++ = '\0';
        if (dc_streq(*arguments, "record"))
            options->unrecorded = dc_streq(value, "off");
        else if (!dc_setting_find(*arguments) || !value)
            return dc_fail(err, "'%s' is not an engine key with a value", *arguments);
        else
            DC_TRY(dc_settings_set(
                &settings, *arguments,
                &(dc_node){ .file = "argument", .text = value, .size = strlen(value) }, err));
    }
    options->settings = settings.engine;
    return DC_OK;
}

static dc_status open_model(dc_model **out, char *name, dc_error *err)
{
    if (!dc_starts_with(name, "random:")) return dc_model_open(out, name, err);
    int n_layers = (int)strtol(name + strlen("random:"), &name, 10);
    return dc_random_llama(out, n_layers, *name == '/' ? (int)strtol(name + 1, NULL, 10) : 0, err);
}

static dc_status measure(dc_engine *engine, const dc_config *config, char *line, dc_error *err)
{
    long n = strtol(line, &line, 10), n_prompt = strtol(line, &line, 10),
         n_new = strtol(line, &line, 10);
    if (n < 1 || n > MAX_SEQUENCES || n_prompt < 1 || n_new < 1 ||
        n_prompt + n_new > DC_MIN(MAX_POSITIONS, config->context) ||
        n * DC_ROUND_UP(n_prompt + n_new, DC_PAGE) > MAX_TOKENS)
        return dc_fail(err, "cannot run that shape");
    dc_sequence *sequences[MAX_SEQUENCES];
    dc_random random = { 1 };
    for (int s = 0; s < n; s++) {
        int ids[MAX_POSITIONS];
        for (int i = 0; i < n_prompt; i++)
            ids[i] = dc_random_int(&random, 0, config->vocab - 1);
        sequences[s] =
            dc_sequence_new(s, &(dc_ints){ ids, (int)n_prompt },
                            &(dc_generate){ .max_tokens = (int)n_new, .ignore_eos = true });
        dc_engine_submit(engine, sequences[s]);
    }
    double start = dc_seconds();
    dc_status st = dc_engine_step(engine, err);
    double prefilled = dc_seconds();
    while (st == DC_OK && dc_engine_n_unfinished(engine))
        st = dc_engine_step(engine, err);
    if (st == DC_OK)
        printf("%ld sequences, %ld prompt tokens, %ld new: %.6f %.6f\n", n, n_prompt, n_new,
               prefilled - start, dc_seconds() - prefilled);
    fflush(stdout);
    for (int s = 0; s < n; s++)
        dc_sequence_free(sequences[s]);
    return st;
}

int main(int argc, char **argv)
{
    dc_engine_options options = { .n_pages = MAX_TOKENS / DC_PAGE, .n_positions = MAX_POSITIONS };
    dc_model *model = NULL;
    dc_engine *engine = NULL;
    dc_error err;
    dc_status st = argc < 2 ? dc_fail(&err, "which model?") : configure(&options, argv + 2, &err);
    if (st == DC_OK) st = open_model(&model, argv[1], &err);
    if (st == DC_OK) st = dc_engine_new(&engine, model, &options, &err);
    if (st == DC_OK) {
        const dc_device *device = dc_engine_placement(engine)->devices.at[0];
        printf("%s%s, %s kernels\n", device->name, device->is_simulated ? " (SIMULATED)" : "",
               device->kernels);
        fflush(stdout);
    }
    for (char line[128]; st == DC_OK && fgets(line, sizeof line, stdin);)
        st = measure(engine, &model->config, line, &err);
    if (st != DC_OK) fprintf(stderr, "bench-engine: %s\n", err.message);
    dc_engine_free(engine);
    dc_model_free(model);
    return st == DC_OK ? 0 : 2;
}
