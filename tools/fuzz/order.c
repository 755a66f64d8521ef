/* The fuzz target for the llama-server probe's reader of orders. The probe shares names with the
 * rest of detcheck, so this is a program of its own. It plays a server that has a model and is
 * idle, and a check that sends orders through the folder. */
#include "probes/llama_server/probe.h"

#include <jansson.h>
#include <sched.h>
#include <stdlib.h>

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

static const char *version(void)
{
    return "0";
}

static void *model_of(void *context)
{
    return context;
}

static int32_t no_window(void *model)
{
    return 0;
}

static bool is_hybrid(void *model)
{
    return false;
}

static int32_t read_key(void *model, const char *key, char *value, size_t size)
{
    return snprintf(value, size, "llama");
}

static void start_server(void)
{
    dc_host = (dc_host_functions){ .ggml_version = version,
                                   .llama_get_model = model_of,
                                   .llama_model_n_swa = no_window,
                                   .llama_model_is_hybrid = is_hybrid,
                                   .llama_model_meta_val_str = read_key };
    dc_probe.context = &dc_host;
    dc_orders_listen("recordings");
}

/* detcheck replaces what is not UTF-8, which a reply may quote from this order or an earlier one.
 */
static size_t read_as_ascii(void *buffer, size_t size, void *file)
{
    size_t n = fread(buffer, 1, size, file);
    for (unsigned char *c = buffer; c < (unsigned char *)buffer + n; c++)
        if (*c >= 0x80) *c = '?';
    return n;
}

/* The reply must be JSON. */
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    static int id;
    if (memchr(bytes, '/', size)) return -1; /* which could name any file of this machine */
    remove("recordings/reply");
    FILE *order = fopen("draft", "we");
    if (!order) abort();
    fprintf(order, "id %d\n", id);
    fwrite(bytes, 1, size, order);
    if (fclose(order) != 0 || rename("draft", "recordings/order") != 0) abort();
    if (id++ == 0) start_server();

    FILE *file;
    while (!(file = fopen("recordings/reply", "re")))
        sched_yield();
    json_t *reply = json_load_callback(read_as_ascii, file, 0, NULL);
    if (!reply) abort();
    json_decref(reply);
    fclose(file);
    return 0;
}
