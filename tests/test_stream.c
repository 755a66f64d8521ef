/* The recording's format. These streams are written word by word, as docs/formats.md has them, and
 * not by our own writer. */
#include "harness/check/check.h"
#include "harness/compare/locate.h"
#include "harness/target/outcome.h"
#include "tests/sandbox.h"

enum { END, GRAPH, STEP, ROW, INHERIT, RETRACT, VALUES, ANOMALY };

static dc_error why;

static void add(dc_text *stream, uint64_t type, const void *payload, uint64_t size)
{
    dc_text_add(stream, &type, 8);
    dc_text_add(stream, &size, 8);
    dc_text_add(stream, payload, size);
    dc_text_add(stream, (char[8]){ 0 }, -size % 8);
}

#define ADD_WORDS(stream, type, ...) \
    add(stream, type, (int32_t[]){ __VA_ARGS__ }, sizeof(int32_t[]){ __VA_ARGS__ })

static dc_text begin_with(const char *graph)
{
    dc_text stream = { 0 };
    dc_text_add(&stream, "DCRECORD\1\0\0\0\0\0\0\0", 16);
    add(&stream, GRAPH, graph, strlen(graph));
    ADD_WORDS(&stream, STEP, 0, 0);
    return stream;
}

/* Of an engine that has no plans, and one tap under a name of its own. */
static dc_text begin(void)
{
    return begin_with(
        "{\"dtype\": \"bf16\", \"ranks\": 0, \"taps\": [{\"name\": \"mixer\", \"width\": 2},"
        "{\"name\": \"layers.0.kv_cache\", \"width\": 2}, {\"name\": \"logits\", \"width\": 2}]}");
}

/* It is row 0 of its step and predicts a token. Its slot is its position. */
static void add_row(dc_text *stream, int request, int position, int token, int mixer)
{
    ADD_WORDS(stream, ROW, request, position, token, position, 0, 0, mixer, 0, 20, 0, 30, 0);
}

static dc_status open_bytes(dc_recording **out, const char *bytes, size_t size)
{
    FILE *file = tmpfile();
    ck_assert(file && fwrite(bytes, 1, size, file) == size && fflush(file) == 0);
    dc_status st = dc_recording_open(out, fileno(file), &why);
    fclose(file);
    return st;
}

static dc_recording *finish(dc_text *stream)
{
    dc_recording *recording;
    add(stream, END, "", 0);
    ck_assert_msg(open_bytes(&recording, kept(stream->bytes), stream->size) == DC_OK, "%s",
                  why.message);
    return recording;
}

static dc_site first_difference(dc_recording *recording)
{
    dc_track a = dc_recording_track(recording, 0), b = dc_recording_track(recording, 1);
    dc_site site = dc_locate(&a, &b, (dc_search){ 0 }).first;
    dc_recording_free(recording);
    return site;
}

START_TEST(rows_go_by_request_and_position_with_their_values)
{
    dc_text s = begin();
    add_row(&s, 1, 0, 7, 10);
    ADD_WORDS(&s, VALUES, 0, 0, 0x3f800000, 0x40000000);
    ADD_WORDS(&s, 99, 1, 2, 3); /* of a later release */
    ADD_WORDS(&s, STEP, 1, 0);
    add_row(&s, 1, 1, 8, 11);
    dc_recording *recording = finish(&s);
    dc_track track = dc_recording_track(recording, 1);
    ck_assert(track.tokens.n == 2 && track.tokens.at[1] == 8 && track.dtype == DC_BF16);
    ck_assert_int_eq(track.graph->taps.at[0].op, DC_OP_OPAQUE);
    ck_assert_int_eq(dc_graph_find_role(track.graph, DC_ROLE_LOGITS), 2);
    dc_row first = dc_track_row(&track, (dc_site){ 0, 0 }),
           second = dc_track_row(&track, (dc_site){ 0, 1 });
    ck_assert(first.fingerprint == 10 && !first.values);
    ck_assert(second.fingerprint == 11 && second.step == 1 && second.values[1] == 2);
    ck_assert(!dc_track_row(&track, (dc_site){ 0, 2 }).is_recorded);
    ck_assert_int_eq(dc_recording_track(recording, 5).tokens.n, 0);
    dc_recording_free(recording);
}
END_TEST

START_TEST(every_version_of_a_row_is_compared_unless_it_was_retracted)
{
    bool retracts = _i;
    dc_text s = begin();
    for (int i = 0; i < 4; i++)
        add_row(&s, i / 2, i % 2, 7, i == 3 ? 99 : 10);
    if (retracts) ADD_WORDS(&s, RETRACT, 1, 1, 0, 0);
    add_row(&s, 1, 1, 7, 10);
    ck_assert_int_eq(first_difference(finish(&s)).tap, retracts ? -1 : 0);
}
END_TEST

START_TEST(a_row_that_is_wrong_only_when_computed_again_is_found)
{
    dc_text s = begin();
    for (int i = 0; i < 4; i++)
        add_row(&s, i > 0, 0, 7, i == 2 ? 99 : 10);
    dc_site site = first_difference(finish(&s));
    ck_assert(site.tap == 0 && site.version == 1);
}
END_TEST

/* Each of so many taps is in turn the first that differs, and all after it differ too. */
START_TEST(no_tap_is_passed_over)
{
    enum { N_TAPS = 40, HEAD = 6 };
    dc_text graph = { 0 };
    dc_text_printf(&graph, "{\"dtype\": \"bf16\", \"ranks\": 0, \"taps\": [");
    for (int tap = 0; tap < N_TAPS; tap++)
        dc_text_printf(&graph, "{\"name\": \"mixer%d\", \"width\": 2}%s", tap,
                       tap + 1 < N_TAPS ? "," : "]}");
    kept(graph.bytes);
    for (int first = 0; first < N_TAPS; first++) {
        dc_text s = begin_with(graph.bytes);
        int32_t row[HEAD + 2 * N_TAPS] = { 0 };
        for (int request = 0; request < 2; request++) {
            row[0] = request;
            for (int tap = 0; tap < N_TAPS; tap++)
                row[HEAD + 2 * tap] = 10 + (request && tap >= first);
            add(&s, ROW, row, sizeof row);
        }
        ck_assert_int_eq(first_difference(finish(&s)).tap, first);
    }
}
END_TEST

START_TEST(a_cache_hit_inherits_the_rows_of_whoever_wrote_the_slots_last)
{
    dc_text s = begin();
    add_row(&s, 0, 0, 7, 10);
    add_row(&s, 0, 1, 8, 10);
    add_row(&s, -1, 1, 8, 99);
    ADD_WORDS(&s, INHERIT, 1, 0, 0, 2);
    dc_recording *recording = finish(&s);
    dc_track track = dc_recording_track(recording, 1);
    ck_assert(!dc_track_row(&track, (dc_site){ 2, 0 }).is_recorded); /* the writer's logits */
    dc_site site = first_difference(recording);
    ck_assert(site.tap == 0 && site.position == 1);
}
END_TEST

static dc_text of_every_kind(void)
{
    dc_text s = begin();
    ADD_WORDS(&s, VALUES, 1, 0, 1, 2);
    add_row(&s, 0, 0, 7, 10);
    add_row(&s, 0, 1, 7, 10);
    ADD_WORDS(&s, INHERIT, 1, 0, 0, 2);
    ADD_WORDS(&s, RETRACT, 1, 1, 0, 0);
    ADD_WORDS(&s, ANOMALY, 0, 0, 1, 0, 1);
    add(&s, END, "", 0);
    kept(s.bytes);
    return s;
}

START_TEST(a_stream_that_is_cut_anywhere_is_refused)
{
    dc_text s = of_every_kind();
    dc_recording *recording;
    for (size_t size = 0; size < s.size; size++)
        ck_assert_int_eq(open_bytes(&recording, s.bytes, size), DC_ERROR);
    CONTAINS(why.message, "cut short");
    s.bytes[8] = 2;
    ck_assert_int_eq(open_bytes(&recording, s.bytes, s.size), DC_ERROR);
    CONTAINS(why.message, "version");
}
END_TEST

/* The sanitizers watch the reads. */
START_TEST(a_damaged_stream_is_refused_or_safe_to_read)
{
    static const int32_t words[] = { -1, 0, 1, 2, 3, 6, 200, INT32_MAX, INT32_MIN };
    dc_text s = of_every_kind();
    int n_refused = 0, n_read = 0;
    for (size_t at = 16; at < s.size; at += 4) {
        for (int i = 0; i < DC_COUNT(words); i++) {
            char *bytes = dc_memdup(s.bytes, s.size, 1);
            memcpy(bytes + at, &words[i], 4);
            dc_recording *recording;
            n_refused += open_bytes(&recording, bytes, s.size) != DC_OK;
            n_read += recording != NULL;
            if (recording) ck_assert_int_lt(first_difference(recording).tap, 3);
            free(bytes);
        }
    }
    ck_assert(n_refused > 500 && n_read > 100);
}
END_TEST

START_TEST(a_private_record_that_is_too_short_is_refused)
{
    dc_text s = begin();
    dc_recording *recording;
    dc_dump_record dump = { "focus", "output", .rows = 1, .width = 9, .element_size = 4 };
    add(&s, _i ? DC_RECORD_AUDIT : DC_RECORD_DUMP, &dump, sizeof dump);
    add(&s, END, "", 0);
    ck_assert_int_eq(open_bytes(&recording, kept(s.bytes), s.size), DC_ERROR);
    CONTAINS(why.message, "damaged");
}
END_TEST

#define BLAMES(place) "{\"requests\": [{}, {}], \"isolation\": {\"violation\": {" place "}}}"

/* Of two prompts, beside a recording of three taps. */
static const struct {
    const char *json, *error;
} outcomes[] = {
    { BLAMES("\"tap\": 2, \"request\": 1"), NULL },
    { BLAMES("\"tap\": 3, \"request\": 1"), "tap 3 of request 1" },
    { BLAMES("\"tap\": -1, \"request\": 1"), "tap -1 of request 1" },
    { BLAMES("\"tap\": 2, \"request\": 2"), "tap 2 of request 2" },
    { BLAMES("\"tap\": 2, \"request\": -1"), "tap 2 of request -1" },
    { "{}", "0 outputs for 2 prompts" },
    { "{\"requests\": [{}, {}, {}]}", "3 outputs for 2 prompts" },
};

START_TEST(a_probes_account_must_fit_its_prompts_and_its_recording)
{
    dc_text s = begin();
    dc_outcome outcome = dc_outcome_of(json_loads(outcomes[_i].json, 0, NULL));
    outcome.recording = finish(&s);
    ck_assert_int_eq(dc_outcome_check(&outcome, 2, &why), outcomes[_i].error ? DC_ERROR : DC_OK);
    if (outcomes[_i].error) CONTAINS(why.message, outcomes[_i].error);
    dc_outcome_release(&outcome);
}
END_TEST

/* It counts more prompt tokens than it was given, and has an anomaly but no plans. */
static dc_status run_odd_probe(dc_outcome *out, dc_target *target, const dc_job *job,
                               const dc_watch *watch, dc_error *err)
{
    dc_text s = begin();
    add_row(&s, 0, 0, 7, 10);
    ADD_WORDS(&s, ANOMALY, 1, 0, 0, 0, 0);
    *out = dc_outcome_of(json_pack("{s[{si s[i]}] s{}}", "requests", "prompt_tokens", 99,
                                   "output_ids", 1, "observed"));
    out->recording = finish(&s);
    return DC_OK;
}

START_TEST(a_check_reads_no_more_than_a_probe_gave)
{
    dc_scenario *scenario;
    dc_inputs inputs;
    write_file(
        "s.yaml",
        "torch: {load: 'm:f'}\nprompts: [{ids: [7]}]\ndiagnose: false\nvary: {restarts: 2}\n");
    OK(dc_scenario_load(&scenario, "s.yaml", NULL, &err));
    OK(dc_inputs_load(&inputs, scenario, NULL, &err));
    dc_target target = { run_odd_probe, .can = { .restart = true, .record = true } };
    const json_t *result = kept_json(dc_check_on(
        &target, scenario, &inputs, &(dc_check_options){ .command = "", .folder = "." }));
    ck_assert_str_eq(string_at(item(result, "findings", 0), "tensor"), "layers.0.kv_cache");
    ck_assert_int_eq(count(item(item(result, "runs", 0), "requests", 0), "prompt_ids"), 1);
    dc_inputs_release(&inputs);
    dc_scenario_free(scenario);
}
END_TEST

void stream_suite(TCase *tests)
{
    ADD(rows_go_by_request_and_position_with_their_values);
    ADD_LOOP(every_version_of_a_row_is_compared_unless_it_was_retracted, 2);
    ADD(a_row_that_is_wrong_only_when_computed_again_is_found);
    ADD(no_tap_is_passed_over);
    ADD(a_cache_hit_inherits_the_rows_of_whoever_wrote_the_slots_last);
    ADD(a_stream_that_is_cut_anywhere_is_refused);
    ADD(a_damaged_stream_is_refused_or_safe_to_read);
    ADD_LOOP(a_private_record_that_is_too_short_is_refused, 2);
    ADD_TABLE(a_probes_account_must_fit_its_prompts_and_its_recording, outcomes);
    ADD(a_check_reads_no_more_than_a_probe_gave);
}
