/* finding.h: one thing that is wrong: which outputs, where, and what is known of it.
 *
 * All that any decision rests on is a field here. What is only for the reader, such as the plans in
 * words or the growth of the error, goes into `details` as result.json will have it. */
#ifndef DC_FINDING_H
#define DC_FINDING_H

#include "audit/stats.h"
#include "base/json.h"
#include "graph/graph.h"
#include "harness/result/classify.h"

/* All but the first and the last are about one output, and need no other to differ from. */
typedef enum {
    DC_FOUND_DIFFERENCE,
    DC_FOUND_VIOLATION,
    DC_FOUND_NOT_FINITE,
    DC_FOUND_RANKS_DISAGREE,
    DC_FOUND_MISMATCH /* between the logprobs of all outputs together */
} dc_finding_kind;

/* One pass of one prompt in one run. */
typedef struct {
    const char *run; /* its id, borrowed; NULL for no output */
    int index;       /* of the run, for whoever made it */
    int pass, prompt;
} dc_output_id;

typedef struct {
    char *tensor; /* NULL for nowhere; then only the position may be known */
    int tap, layer, position, version;
    int op, rank; /* all of these are -1 where they are not known */
} dc_place;

enum { DC_AGAINST, DC_RUN }; /* the two sides, as indices */

typedef struct {
    dc_finding_kind kind;
    const char *axis;    /* or NULL */
    dc_output_id ids[2]; /* by side */
    dc_place place;
    dc_facts facts;
    unsigned guilty;               /* of a bug: bit 1 << side for each that has it */
    int violation_pass;            /* in which an audit found an op outside its bound, or -1 */
    bool is_hidden;                /* tensors differ, but what is compared of the outputs agrees */
    bool tokens_part, is_reworded; /* the second also by a text or a tool call alone */
    bool was_seen_inside;          /* its place and facts are from reruns with a probe */
    bool needed_eager_mode;        /* for those, and so the launch itself was not judged */
    bool is_tied;                  /* several tokens share the top score at that place */
    double max_gap;                /* between logprobs, in any of the outputs that differ */
    int n_prompts;                 /* that differ */
    int n_odd, n_alike; /* so many outputs stand out, of so many that had the same settings */
    int n_restarts;     /* the runs that gave those */
    dc_ints others;     /* the indices of other runs with the same symptom, on the same axis */
    json_t *pins;       /* lists of names that may remove it, the narrowest first; or NULL */
    int tokens_to_other_plans[DC_N_OPS]; /* of a reordering; see dc_plans_survey */
    json_t *details;
    dc_text op_dump;   /* the op's tensors, as a safetensors file; */
    bool dumps_script; /* or as a Python script that runs the op */
} dc_finding;

typedef DC_LIST(dc_finding *) dc_findings;

dc_finding *dc_finding_new(dc_finding_kind kind, const char *axis, dc_output_id against,
                           dc_output_id run);
void dc_finding_free(dc_finding *finding); /* accepts NULL */
void dc_findings_release(dc_findings *findings);
void dc_findings_put_bugs_first(dc_findings *findings);
json_t *dc_finding_to_json(const dc_finding *finding);

static inline dc_class dc_finding_class(const dc_finding *finding)
{
    return dc_classify(&finding->facts);
}

/* A hidden difference is no finding until it proves to be a bug. Accepts NULL. */
static inline bool dc_finding_counts(const dc_finding *finding)
{
    return finding && (!finding->is_hidden || dc_finding_class(finding) == DC_BUG);
}

/* Its op is the tap's own, and its rank unknown. `n_prompt` is 0 if that is not known. With no
 * graph, it has only a position. */
void dc_finding_place(dc_finding *finding, const dc_graph *graph, int tap, int position,
                      int n_prompt);

json_t *dc_finding_place_to_json(const dc_finding *finding); /* with what describes that row */

/* Copies that to "first_difference", before the finding moves on. */
void dc_finding_set_aside(dc_finding *finding);

/* Makes it a bug with that violation, which was in the output `id`. Move it there first. */
void dc_finding_convict(dc_finding *finding, const dc_violation *violation, dc_output_id id,
                        bool has_plan);

/* Sets one of the details, and takes `value` over. */
#define dc_finding_add(finding, key, value) json_object_set_new((finding)->details, key, value)

/* Where rounding `is_allowed`, a finding that may be no more than that does not fail the check. */
void dc_finding_excuse(dc_finding *finding, bool is_allowed);

/* Adds to what it may be. */
void dc_finding_hint(dc_finding *finding, const char *format, ...) DC_PRINTF(2, 3);

/* Says what could not be found out. */
void dc_finding_lacks(dc_finding *finding, const char *format, ...) DC_PRINTF(2, 3);

/* Findings with one symptom are reported as one. It borrows its strings. */
typedef struct {
    dc_class class;
    const char *op, *tensor, *axis; /* "" for none */
} dc_symptom;

dc_symptom dc_symptom_of(const dc_finding *finding);
dc_symptom dc_symptom_read(const json_t *finding); /* of a stored one */

/* The same class at the same op: for a bug, at the same tensor of some layer; else on one axis. */
bool dc_same_symptom(dc_symptom a, dc_symptom b);
bool dc_same_kind_of_tensor(dc_symptom a, dc_symptom b);

#endif
