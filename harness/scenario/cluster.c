#include "harness/scenario/cluster.h"

#include <string.h>
#include <unistd.h>

static dc_status read_words(const dc_node **out, const dc_node *list, const char *what,
                            const char *example, dc_error *err)
{
    if (list->kind == DC_NODE_MAP || (list->kind == DC_NODE_SCALAR && strchr(list->text, ' ')))
        return dc_node_fail(err, list, "%s must be a list such as %s; no shell reads it", what,
                            example);
    for (int i = 0; i < dc_node_count(list); i++) {
        const dc_node *word = dc_node_at(list, i);
        if (word->kind != DC_NODE_SCALAR || strlen(word->text) != word->size)
            return dc_node_fail(err, word, "each item of %s must be a single value", what);
    }
    *out = dc_node_count(list) ? list : NULL;
    return DC_OK;
}

/* A name goes on to ssh, which must not take it for an option. */
static bool is_host(const char *text)
{
    size_t n = strspn(text, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-@");
    const char *slots = text + n;
    return n > 0 && *text != '-' &&
           (!*slots ||
            (*slots == ':' && slots[1] >= '1' && !slots[1 + strspn(slots + 1, "0123456789")]));
}

dc_status dc_cluster_read_hosts(void *field, const dc_node *value, dc_error *err)
{
    DC_TRY(read_words(field, value, "hosts", "[node1, node2]", err));
    for (int i = 0; i < dc_node_count(value); i++) {
        const dc_node *host = dc_node_at(value, i);
        if (!is_host(host->text))
            return dc_node_fail(err, host, "'%s' is not a host, such as node1 or node1:4",
                                host->text);
    }
    return DC_OK;
}

dc_status dc_cluster_read_arguments(void *field, const dc_node *value, dc_error *err)
{
    return read_words(field, value, "mpirun", "[--map-by, node]", err);
}

static int count_of(const dc_node *list)
{
    return list ? dc_node_count(list) : 0;
}

json_t *dc_cluster_to_json(const void *field)
{
    const dc_node *list = *(const dc_node *const *)field;
    json_t *words = list ? json_array() : NULL;
    for (int i = 0; i < count_of(list); i++)
        json_array_append_new(words, dc_json_from_string(dc_node_at(list, i)->text));
    return words;
}

static bool binds(const dc_cluster *c)
{
    for (int i = 0; i < count_of(c->arguments); i++)
        if (dc_ends_with(dc_node_at(c->arguments, i)->text, "-bind-to")) return true;
    return false;
}

/* tp is what is being checked, so there are that many ranks however few the cores. A rank has
 * threads, so it is not bound to one core. */
dc_strings dc_cluster_argv(const dc_cluster *c, int n_ranks, const char *program)
{
    dc_strings argv = { 0 };
    DC_PUSH(argv, dc_strdup("mpirun"));
    DC_PUSH(argv, dc_strdup("-n"));
    DC_PUSH(argv, dc_format("%d", n_ranks));
    DC_PUSH(argv, dc_strdup("--oversubscribe"));
    if (geteuid() == 0) DC_PUSH(argv, dc_strdup("--allow-run-as-root"));
    if (!binds(c)) {
        DC_PUSH(argv, dc_strdup("--bind-to"));
        DC_PUSH(argv, dc_strdup("none"));
    }
    if (c->hosts) {
        dc_text hosts = { 0 };
        for (int i = 0; i < count_of(c->hosts); i++)
            dc_text_printf(&hosts, "%s%s", i ? "," : "", dc_node_at(c->hosts, i)->text);
        DC_PUSH(argv, dc_strdup("--host"));
        DC_PUSH(argv, dc_text_take(&hosts));
    }
    for (int i = 0; i < count_of(c->arguments); i++)
        DC_PUSH(argv, dc_strdup(dc_node_at(c->arguments, i)->text));
    DC_PUSH(argv, dc_strdup(program));
    DC_PUSH(argv, dc_strdup("rank"));
    DC_PUSH(argv, NULL);
    return argv;
}
