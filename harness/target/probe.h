/* probe.h: our code inside a server. It is unpacked into a folder that both can reach, and takes
 * its orders there; docs/formats.md has those. */
#ifndef DC_PROBE_H
#define DC_PROBE_H

#include "harness/target/link.h"
#include "harness/target/target.h"

/* Zeroed has no folder yet. */
typedef struct {
    char *folder;
    bool is_scratch;
    int lock;         /* a descriptor, once it has a folder */
    bool needs_flags; /* as it is launched, the server hides its modules */
    bool is_absent;   /* it has never answered, and is not waited for again */
    int n_orders;
    char *recording; /* the name of the one under way, or NULL */
    json_t *begun;   /* the reply to its first order */
} dc_probe;

void dc_probe_release(dc_probe *probe);

/* Brings the server up as the job needs it, and begins its recording if it is to have one. */
dc_status dc_probe_raise(dc_probe *probe, dc_link *link, const dc_job *job, bool fresh,
                         const dc_watch *watch, dc_error *err);

/* How many requests it has seen so far. */
dc_status dc_probe_mark(int *out, dc_probe *probe, dc_link *link, const dc_watch *watch,
                        dc_error *err);

/* Gives the recording, and in *report what an outcome says of it. The caller owns both. */
dc_status dc_probe_end(dc_recording **out, json_t **report, dc_probe *probe, dc_link *link,
                       const dc_watch *watch, dc_error *err);

/* Tells in an outcome's JSON what its probe did not see or do. */
void dc_probe_add_notes(json_t *outcome, const json_t *report, const dc_pins *pins);

/* Orders the end of a recording that is under way, and does not wait. */
void dc_probe_abandon(dc_probe *probe);

/* As a target's `explain`. */
json_t *dc_probe_explain(dc_probe *probe, dc_link *link, const dc_question *question,
                         const dc_watch *watch);

#endif
