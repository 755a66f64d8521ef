#include "harness/scenario/matrix.h"

#include <string.h>

enum { MAX_RUNS = 10000, MAX_REPEATS = 100000, MAX_AXES = 64, MAX_LABEL = 40 };

typedef struct {
    const char *name;
    const dc_setting *setting; /* NULL for `restarts` */
    const dc_node *values;
    bool is_crossed; /* with the others that are */
} axis;

typedef struct {
    axis at[MAX_AXES];
    int n;
} axes;

static const char *without_section(const char *key)
{
    return dc_starts_with(key, "engine.") ? key + strlen("engine.") : key;
}

static dc_status unknown_axis(const dc_node *key, const char *what, dc_error *err)
{
    DC_LIST(const char *) names = { 0 };
    const char *name;
    for (int i = 0; (name = dc_setting_name_at(i)); i++)
        if (!dc_starts_with(name, "torch.") || dc_setting_evidence(dc_setting_find(name)))
            DC_PUSH(names, name);
    if (dc_streq(what, "vary")) {
        DC_PUSH(names, "restarts");
        DC_PUSH(names, "repeats");
    }
    DC_PUSH(names, NULL);
    dc_node_unknown_key(key, what, names.at, err);
    free(names.at);
    return DC_ERROR;
}

static dc_status check_values(const axis *a, dc_error *err)
{
    json_t *seen = json_object();
    dc_status st = dc_node_count(a->values)
                       ? DC_OK
                       : dc_node_fail(err, a->values, "%s needs at least one value", a->name);
    for (int i = 0; i < dc_node_count(a->values) && st == DC_OK; i++) {
        const dc_node *value = dc_node_at(a->values, i);
        char *text = dc_node_format(value);
        st = dc_settings_set(&(dc_settings){ 0 }, a->name, value, err);
        if (st == DC_OK && json_object_get(seen, text))
            st = dc_node_fail(err, value,
                              "%s has the value %s twice; to run the same settings again, use "
                              "restarts or repeats",
                              a->name, text);
        json_object_set_new(seen, text, json_true());
        free(text);
    }
    json_decref(seen);
    return st;
}

static dc_node *list_of_numbers(dc_document *document, const dc_node *at, int first, int last)
{
    dc_node *list = dc_node_new(document, DC_NODE_LIST, at->file, at->line);
    for (int i = first; i <= last; i++) {
        char text[16];
        DC_PUSH(list->items, dc_node_scalar(document, text, snprintf(text, sizeof text, "%d", i),
                                            at->file, at->line));
    }
    return list;
}

/* Some axes are written more briefly than as a list of their values. */
static dc_status spell_out(axis *a, dc_document *document, dc_error *err)
{
    static const char *const ends[] = { "from", "to", NULL };
    const dc_node *given = a->values;
    dc_node *list = list_of_numbers(document, given, 0, -1);
    int n = 0;
    bool is_on = false;
    if (dc_streq(a->name, "restarts") ||
        (dc_streq(a->name, "schedules") && given->kind != DC_NODE_LIST)) {
        DC_TRY(dc_node_int(&n, given, a->name, 1, MAX_RUNS, err));
        a->values = list_of_numbers(document, given, !a->setting, n);
    } else if (dc_streq(a->name, "schedules")) { /* seeds */
        a->values = list = list_of_numbers(document, given, 0, 0);
        for (int i = 0; i < given->items.n; i++)
            DC_PUSH(list->items, given->items.at[i]);
    } else if (dc_streq(a->name, "decode_vs_prefill")) {
        DC_TRY(dc_node_bool(&is_on, given, a->name, err));
        for (int i = 0; i <= is_on; i++)
            DC_PUSH(list->items, dc_node_scalar(document, i ? "true" : "false", 5 - i, given->file,
                                                given->line));
        a->values = list;
    } else if (dc_node_find(given, "from") || dc_node_find(given, "to")) {
        DC_TRY(dc_node_check_keys(given, a->name, ends, err));
        if (!dc_node_get(given, "from") || !dc_node_get(given, "to"))
            return dc_node_fail(err, given, "a range needs both from and to");
        for (int i = 0; i < 2; i++)
            DC_PUSH(list->items, dc_node_get(given, ends[i]));
        a->values = list;
    }
    return DC_OK;
}

static const axis *find_axis(const axes *list, const char *name)
{
    for (int i = 0; i < list->n; i++)
        if (dc_streq(list->at[i].name, name)) return &list->at[i];
    return NULL;
}

/* `taken` are the axes of `each` when this reads `vary`, and NULL when it reads `each`. */
static dc_status read_axes(axes *out, dc_document *document, const dc_node *map, const axes *taken,
                           dc_error *err)
{
    const char *what = taken ? "vary" : "each";
    if (map && map->kind != DC_NODE_MAP)
        return dc_node_fail(err, map, "%s must be a mapping of axes to lists of values", what);
    for (int i = 0; map && i < map->keys.n; i++) {
        const dc_node *key = map->keys.at[i];
        axis a = { without_section(key->text), dc_setting_find(without_section(key->text)),
                   map->items.at[i] };
        bool is_count =
            taken && (dc_streq(key->text, "restarts") || dc_streq(key->text, "repeats"));
        if (!a.setting && !is_count) return unknown_axis(key, what, err);
        if (dc_node_is_null(a.values) || dc_streq(a.name, "repeats")) continue;
        if (find_axis(out, a.name) || (taken && find_axis(taken, a.name)))
            return dc_node_fail(err, key, "%s is an axis already", a.name);
        if (!taken && (dc_streq(a.name, "decode_vs_prefill") || dc_streq(a.name, "schedules")))
            return dc_node_fail(
                err, key, "%s needs a baseline to differ from, so it belongs under vary", a.name);
        DC_TRY(spell_out(&a, document, err));
        if (a.setting) DC_TRY(check_values(&a, err));
        if (out->n == MAX_AXES) return dc_node_fail(err, key, "there can be %d axes", MAX_AXES);
        out->at[out->n++] = a;
    }
    return DC_OK;
}

/* A run that rescores takes its tokens from its neighbour, which must have all other settings. */
static void move_to_end(axes *list, const char *name)
{
    for (int i = 0; i + 1 < list->n; i++)
        if (dc_streq(list->at[i].name, name)) DC_SWAP(list->at[i], list->at[i + 1]);
}

/* A schedule would overwrite these, so crossing it with them would vary nothing. */
static dc_status check_schedules(const axes *vary, const axes *each, dc_error *err)
{
    static const char *const mixed[] = { "batch",     "prefill_chunk", "prefix_cache",
                                         "kv_blocks", "traffic",       "history",
                                         "order",     "length",        NULL };
    const axes *lists[] = { each, vary };
    const axis *own = find_axis(vary, "schedules");
    for (int l = 0; own && l <= own->is_crossed; l++)
        for (const axis *a = lists[l]->at; a < lists[l]->at + lists[l]->n; a++)
            if (dc_name_index(mixed, a->name) >= 0 &&
                (l == 0 || (a->is_crossed && dc_node_count(a->values) > 1)))
                return dc_node_fail(
                    err, a->values,
                    "each schedule chooses its own %s, so the two axes cannot be combined",
                    a->name);
    return DC_OK;
}

/* A long value, such as a list of prompts, goes by its number. */
static void add_label(dc_text *id, const axis *a, int choice)
{
    char *value = dc_node_format(dc_node_at(a->values, choice));
    dc_text_printf(id, "%s%s=", id->size && !dc_ends_with(id->bytes, "/") ? "," : "", a->name);
    if (strlen(value) > MAX_LABEL)
        dc_text_printf(id, "#%d", choice);
    else
        dc_text_puts(id, value);
    free(value);
}

/* The values were checked, so this cannot fail. */
static void apply(dc_settings *settings, const axes *list, const int *choices)
{
    dc_error unused;
    for (int i = 0; i < list->n; i++)
        if (list->at[i].setting)
            dc_settings_set(settings, list->at[i].name, dc_node_at(list->at[i].values, choices[i]),
                            &unused);
}

/* Counts like an odometer; false once it is back at zero. */
static bool next_choices(int *choices, const axes *list)
{
    for (int i = list->n - 1; i >= 0; i--) {
        if (++choices[i] < dc_node_count(list->at[i].values)) return true;
        choices[i] = 0;
    }
    return false;
}

typedef struct {
    dc_matrix_spec *out;
    const axes *vary;
    const char *prefix;
    dc_settings settings;
} group;

/* Adds the run at `choices`, then those that differ from it on one axis from `first_axis` on. */
static void add_runs(const group *g, int *choices, int against, int first_axis)
{
    dc_run_spec run = { .against = against, .settings = g->settings, .number = g->out->runs.n };
    dc_text id = { 0 };
    dc_text_puts(&id, g->prefix);
    for (int i = 0; i < g->vary->n; i++)
        if (choices[i]) add_label(&id, &g->vary->at[i], choices[i]);
    if (against < 0) dc_text_puts(&id, "baseline");
    if (against >= 0) run.axis = g->vary->at[first_axis - 1].name;
    run.id = dc_text_take(&id);
    apply(&run.settings, g->vary, choices);
    int self = g->out->runs.n;
    DC_PUSH(g->out->runs, run);

    for (int i = first_axis; i < g->vary->n; i++) {
        if (against >= 0 && !(g->vary->at[first_axis - 1].is_crossed && g->vary->at[i].is_crossed))
            continue;
        for (choices[i] = 1; choices[i] < dc_node_count(g->vary->at[i].values); choices[i]++)
            add_runs(g, choices, self, i + 1);
        choices[i] = 0;
    }
}

static double count_runs(const axes *list, bool crosses_all)
{
    double n_crossed = 1, n_others = 0;
    for (const axis *a = list->at; a < list->at + list->n; a++) {
        if (crosses_all || a->is_crossed)
            n_crossed *= dc_node_count(a->values);
        else
            n_others += dc_node_count(a->values) - 1;
    }
    return n_crossed + n_others;
}

/* `one`, `all`, or a list of the axes to cross. A --set may have removed one of those. */
static dc_status read_combine(axes *vary, const dc_node *node, dc_error *err)
{
    static const char *const ways[] = { "one", "all", NULL };
    int is_all = false;
    bool is_list = node && node->kind == DC_NODE_LIST;
    if (!is_list) DC_TRY(dc_node_choice(&is_all, node, "combine", ways, err));
    for (int i = 0; is_list && i < node->items.n; i++)
        if (!dc_setting_find(node->items.at[i]->text) &&
            !dc_streq(node->items.at[i]->text, "restarts"))
            return unknown_axis(node->items.at[i], "combine", err);
    for (int i = 0; i < vary->n; i++)
        vary->at[i].is_crossed = is_list ? dc_node_lists(node, vary->at[i].name) : is_all;
    if (!is_list && !is_all) return DC_OK;
    move_to_end(vary, "decode_vs_prefill");
    move_to_end(vary, "schedules");
    return DC_OK;
}

dc_status dc_matrix_read(dc_matrix_spec *out, dc_document *document, const dc_node *root,
                         const dc_settings *base, dc_error *err)
{
    const dc_node *vary_node = dc_node_get(root, "vary");
    axes each = { 0 }, vary = { 0 };
    *out = (dc_matrix_spec){ .repeats = 1 };
    DC_TRY(read_axes(&each, document, dc_node_get(root, "each"), NULL, err));
    DC_TRY(read_axes(&vary, document, vary_node, &each, err));
    DC_TRY(dc_node_int(&out->repeats, dc_node_get(vary_node, "repeats"), "repeats", 1, MAX_REPEATS,
                       err));
    DC_TRY(read_combine(&vary, dc_node_get(root, "combine"), err));
    DC_TRY(check_schedules(&vary, &each, err));
    double n_runs = count_runs(&each, true) * count_runs(&vary, false);
    if (n_runs > MAX_RUNS)
        return dc_node_fail(err, vary_node ? vary_node : root,
                            "this makes %.0f runs, and the limit is %d", n_runs, MAX_RUNS);

    int choices[MAX_AXES] = { 0 };
    do {
        dc_text prefix = { 0 };
        for (int i = 0; i < each.n; i++)
            add_label(&prefix, &each.at[i], choices[i]);
        dc_text_puts(&prefix, each.n ? "/" : "");
        group g = { out, &vary, prefix.bytes, *base };
        apply(&g.settings, &each, choices);
        add_runs(&g, (int[MAX_AXES]){ 0 }, -1, 0);
        free(prefix.bytes);
    } while (next_choices(choices, &each));
    return DC_OK;
}

void dc_matrix_spec_release(dc_matrix_spec *matrix)
{
    for (int i = 0; i < matrix->runs.n; i++)
        free(matrix->runs.at[i].id);
    free(matrix->runs.at);
}

static bool is_dealt(const dc_matrix_spec *m, int i)
{
    return m->runs.at[i].against >= 0 || i + 1 == m->runs.n || m->runs.at[i + 1].against < 0;
}

void dc_matrix_keep_shard(dc_matrix_spec *m, int index, int n_shards)
{
    int n_dealt = 0, n_kept = 0,
        *places = dc_alloc(m->runs.n, sizeof *places); /* 1 + the new index */
    for (int i = 0; i < m->runs.n; i++)
        n_dealt += is_dealt(m, i);
    int n_hands = DC_MAX(DC_MIN(n_shards, n_dealt), 1);
    for (int i = 0, turn = 0; i < m->runs.n; i++)
        if (is_dealt(m, i) && turn++ % n_hands == index % n_hands)
            for (int needed = i; needed >= 0; needed = m->runs.at[needed].against)
                places[needed] = 1;
    for (int i = 0; i < m->runs.n; i++) {
        dc_run_spec run = m->runs.at[i];
        if (run.against >= 0) run.against = places[run.against] - 1;
        if (places[i])
            m->runs.at[(places[i] = ++n_kept) - 1] = run;
        else
            free(run.id);
    }
    m->runs.n = n_kept;
    free(places);
}
