/* What the trials of a finding found: a fix, a threshold and a repro. */
#include "harness/report/topics.h"

char *dc_words_fix(const json_t *fix)
{
    dc_text text = { 0 };
    size_t i;
    const json_t *value;
    const json_t *pins =
        dc_json_at(fix, "in_python") || json_object_get(dc_json_at(fix, "set"), "server.pin")
            ? NULL
            : dc_json_at(fix, "pin");
    json_array_foreach (pins, i, value)
        dc_text_printf(&text, "%s%s", i ? "," : "--set 'engine.pin=[",
                       dc_words_item(dc_json_at(fix, "pin"), i));
    dc_text_puts(&text, i ? "]'" : "");
    const char *key;
    json_object_foreach (dc_json_at(fix, "set"), key, value) {
        char *shown = dc_words_value(value);
        dc_text_printf(&text, "%s--set '%s=%s'", text.size ? " " : "", key, shown);
        free(shown);
    }
    return dc_text_take(&text);
}

void dc_say_fix(dc_lines *lines, const json_t *f)
{
    const json_t *fix = dc_json_at(f, "fix"), *causes = dc_json_at(f, "causes");
    for (size_t i = 1; i < json_array_size(causes); i++) {
        const json_t *next = json_array_get(causes, i);
        DC_SAY(lines, i == 1 ? "next cause" : "", "%s: %s", dc_json_string(next, "tensor"),
               dc_json_at(next, "cause") ? dc_json_string(next, "cause")
               : dc_json_at(next, "module")
                   ? "the first tensor that still differs"
                   : "it differs although the order of summation is the same");
    }
    const json_t *pinned = dc_json_at(f, "pinned");
    if (pinned) {
        char *flags = dc_words_fix(pinned);
        DC_SAY(lines, "confirmed",
               "the runs agree with %s, as do %d other prompts, of which %d differ without it",
               flags, dc_json_int(pinned, "held_out.prompts"),
               dc_json_int(pinned, "held_out.diverged_before"));
        free(flags);
    }
    if (!fix) {
        if (dc_json_bool(f, "cut_short") && !pinned)
            DC_SAY(lines, "fix", "the search for one was cut short");
        else if (json_array_size(causes) && !pinned)
            DC_SAY(lines, "fix", "no set of pins that was tried made the runs agree");
        return;
    }
    char *flags = dc_words_fix(fix);
    if (dc_json_bool(fix, "workaround"))
        DC_SAY(lines, "workaround", "%s, confirmed by a run; the kernel still has its bug", flags);
    else if (dc_json_at(fix, "cost"))
        DC_SAY(lines, "fix", "%s, confirmed by a run whose steps took %.2g s instead of %.2g s",
               flags, number_at(fix, "cost.seconds", 1), number_at(fix, "cost.seconds", 0));
    else
        DC_SAY(lines, "fix", "%s, confirmed by a run", flags);
    if (dc_json_at(fix, "start")) DC_SAY(lines, "", "that is: %s", dc_json_string(fix, "start"));
    if (dc_json_at(fix, "in_python"))
        DC_SAY(lines, "", "in your own code: %s", dc_json_string(fix, "in_python"));
    if (dc_json_at(fix, "held_out"))
        DC_SAY(lines, "", "it also works on %d other prompts, of which %d differ%s without it",
               dc_json_int(fix, "held_out.prompts"), dc_json_int(fix, "held_out.diverged_before"),
               dc_json_int(fix, "held_out.diverged_before") == 1 ? "s" : "");
    if (dc_json_bool(fix, "prevents_variation"))
        DC_SAY(lines, "", "it works by disabling what was varied");
    if (dc_json_at(fix, "still_varies"))
        DC_SAY(lines, "",
               "%s still sums in different orders; these prompts round alike, but others may not",
               dc_json_string(fix, "still_varies"));
    free(flags);
}

void dc_say_threshold(dc_lines *lines, const json_t *f)
{
    const json_t *threshold = dc_json_at(f, "threshold");
    const char *axis = dc_json_string(f, "axis");
    if (!threshold) return;
    double bad = dc_json_number(threshold, "bad"),
           first = dc_json_number(threshold, "first_differing");
    DC_SAY(lines, "threshold", "absent at %s=%.12g, present at %s=%.12g%s%s", axis,
           dc_json_number(threshold, "good"), axis, bad,
           dc_json_bool(threshold, "exact") || dc_json_bool(threshold, "complete")
               ? ""
               : "; the search ended early",
           dc_json_bool(threshold, "monotonic") ? ""
                                                : "; not monotonic: it goes away again further on");
    if (first != bad) DC_SAY(lines, "", "%s=%.12g already differs, in another way", axis, first);
}

void dc_say_repro(dc_lines *lines, const json_t *f)
{
    const json_t *repro = dc_json_at(f, "repro");
    int n_prompts = dc_json_int(repro, "prompts"), n_tokens = dc_json_int(repro, "prompt_tokens");
    char tokens[32] = "";
    if (n_tokens) snprintf(tokens, sizeof tokens, ", %d token%s", n_tokens, dc_plural(n_tokens));
    if (repro)
        DC_SAY(lines, "repro", "%s, beside the report: %d prompt%s%s%s",
               dc_json_string(repro, "file"), n_prompts, dc_plural(n_prompts), tokens,
               dc_json_bool(repro, "verified") ? ""
               : dc_json_bool(repro, "cut_short")
                   ? "; there was no time to try it"
                   : "; it did NOT reproduce this when it was tried");
    if (dc_json_at(f, "script"))
        DC_SAY(lines, repro ? "" : "repro", "%s %s", dc_json_string(f, "script"),
               dc_json_at(f, "tensor") && !is_probed(f)
                   ? "runs that one op both ways, and needs only torch"
                   : "sends these requests both ways, and needs only Python");
    if (dc_json_at(f, "op_script"))
        DC_SAY(lines, repro || dc_json_at(f, "script") ? "" : "repro",
               "%s runs that one op both ways, and needs only torch",
               dc_json_string(f, "op_script"));
    if (dc_json_at(f, "tensors"))
        DC_SAY(lines, repro ? "" : "tensors", "%s has the op's inputs and outputs",
               dc_json_string(f, "tensors"));
}
