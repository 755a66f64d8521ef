/* Text on its way in and out: tokenizing, escaping and templates. */
#include "engine/load/tokenizer/tokenizer.h"
#include "harness/report/template.h"
#include "tests/sandbox.h"

#include <math.h>

static const struct {
    const char *bytes, *visible, *lossy;
} texts[] = {
    { "plain 深度", "plain 深度", "plain 深度" },
    { "a\n\033[31m", "a\\n\\x1b[31m", "a\n\033[31m" },
    { "\xc2\x9b", "\\u009b", "\xc2\x9b" },
    { "cut \xe6\xb7!", "cut \\xe6\\xb7!", "cut \xef\xbf\xbd!" },
    { "\xff\x80", "\\xff\\x80", "\xef\xbf\xbd\xef\xbf\xbd" },
};

START_TEST(untrusted_bytes_become_harmless_text)
{
    dc_text visible = { 0 }, lossy = { 0 };
    dc_text_add_visible(&visible, texts[_i].bytes, strlen(texts[_i].bytes));
    dc_text_add_lossy(&lossy, texts[_i].bytes, strlen(texts[_i].bytes));
    ck_assert_str_eq(kept(visible.bytes), texts[_i].visible);
    ck_assert_str_eq(kept(lossy.bytes), texts[_i].lossy);
}
END_TEST

START_TEST(floats_survive_json)
{
    static const float values[] = { 0.1f, -1e-45f, 3.4028235e38f, 16777216.0f, -0.0f, INFINITY };
    json_t *list = kept_json(json_array());
    for (int i = 0; i < DC_COUNT(values); i++)
        json_array_append_new(list, dc_json_from_float(values[i]));
    const char *text = kept(dc_json_format(list));
    CONTAINS(text, "[0.1, ");
    json_t *back = kept_json(json_loads(text, 0, NULL));
    for (int i = 0; i < DC_COUNT(values); i++)
        ck_assert_mem_eq(&(float){ dc_json_to_float(json_array_get(back, i)) }, &values[i],
                         sizeof(float));
}
END_TEST

START_TEST(templates_repeat_and_escape)
{
    dc_text page = { 0 };
    dc_template_fill(&page, "{{#rows}}<i>{{name}}{{unit}}</i>{{/rows}}{{#absent}}no{{/absent}}",
                     kept_json(json_pack("{ss s[{ss}{si}]}", "unit", "s", "rows", "name",
                                         "<b>{{unit}}", "name", 2)),
                     dc_escape_markup, 100);
    ck_assert_str_eq(kept(page.bytes), "<i>&#60;b&#62;{{unit}}s</i><i>2s</i>");
}
END_TEST

static const char tokenizer_json[] =
    "{\"added_tokens\": [{\"id\": 9, \"content\": \"<s>\"}, {\"id\": 10, \"content\": \"<s>b\"}],"
    " \"pre_tokenizer\": {\"type\": \"ByteLevel\"}, \"decoder\": {\"type\": \"ByteLevel\"},"
    " \"model\": {\"vocab\": {\"a\": 0, \"b\": 1, \"Ġ\": 2, \"aa\": 3, \"ab\": 4, \"Ġa\": 5, "
    "\"aab\": 6},"
    "             \"merges\": [\"a b\", [\"a\", \"a\"], \"Ġ a\", \"a ab\"]}}";

static const struct {
    const char *why, *text, *ids;
} encodings[] = {
    { "the leftmost of equal ranks", "aaa", "[3, 0]" },
    { "the lowest rank first", "aab", "[6]" },
    { "a space joins the next word", "b a  a", "[1, 5, 2, 5]" },
    { "the longest added token", "a<s>b<s>a", "[0, 10, 9, 0]" },
};

START_TEST(bpe_merges_by_rank)
{
    dc_tokenizer *tokenizer;
    dc_encoding encoding;
    dc_text back = { 0 };
    write_file("tokenizer.json", tokenizer_json);
    OK(dc_tokenizer_open(&tokenizer, ".", &err));
    OK(dc_tokenizer_encode(&encoding, tokenizer, encodings[_i].text, strlen(encodings[_i].text),
                           true, &err));
    const char *ids =
        kept(json_dumps(kept_json(dc_json_from_ints(encoding.ids.at, encoding.ids.n)), 0));
    ck_assert_msg(dc_streq(ids, encodings[_i].ids), "%s: got %s", encodings[_i].why, ids);
    dc_tokenizer_decode(&back, tokenizer, encoding.ids.at, encoding.ids.n);
    ck_assert_str_eq(kept(back.bytes), encodings[_i].text);
    free(encoding.ids.at);
    dc_tokenizer_free(tokenizer);
}
END_TEST

START_TEST(an_unknown_stage_is_refused)
{
    dc_tokenizer *tokenizer;
    dc_error err;
    write_file("tokenizer.json", tokenizer_json);
    edit_json("tokenizer.json", "normalizer", "{\"type\": \"Precompiled\"}");
    ck_assert_int_eq(dc_tokenizer_open(&tokenizer, ".", &err), DC_ERROR);
    CONTAINS(err.message, "tokenizer.json: the stage 'Precompiled' is not supported");
}
END_TEST

START_TEST(a_frame_with_a_negative_id_is_refused)
{
    dc_tokenizer *tokenizer;
    dc_error err;
    write_file("tokenizer.json", tokenizer_json);
    edit_json(
        "tokenizer.json", "post_processor",
        "{\"type\": \"TemplateProcessing\", \"single\": [{\"SpecialToken\": {\"id\": \"s\"}}], "
        "\"special_tokens\": {\"s\": {\"ids\": [-2147483648]}}}");
    ck_assert_int_eq(dc_tokenizer_open(&tokenizer, ".", &err), DC_ERROR);
    CONTAINS(err.message, "adds a token that has no valid id");
}
END_TEST

void text_suite(TCase *tests)
{
    ADD_TABLE(untrusted_bytes_become_harmless_text, texts);
    ADD(floats_survive_json);
    ADD(templates_repeat_and_escape);
    ADD_TABLE(bpe_merges_by_rank, encodings);
    ADD(an_unknown_stage_is_refused);
    ADD(a_frame_with_a_negative_id_is_refused);
}
