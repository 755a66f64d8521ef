/* stream.h: the recording that an engine writes as it runs. docs/formats.md has the bytes.
 *
 * A stream is a magic word and a version, and then records, each with its type and its size. The
 * first record has the graph. Then, for each step, come its plans and one record for each row, with
 * a fingerprint of every tap. That is 8 bytes a tap, so recording is always on. Whole rows are
 * written only on request. An end record tells a finished stream from one that was cut off.
 *
 * A row is one position of one request. It is never named by its step or its place in the batch,
 * since two runs agree on neither: that is what they vary. So two recordings are compared by
 * walking the same (position, tap) in both, in order of execution, up to the first fingerprints
 * that differ. A fingerprint is a sum of integers, so ranks add theirs in any order, and it is the
 * same however the row was sharded. Finding the first difference takes no second run.
 *
 * The writer only appends, and keeps no state but the graph, so it can be a few lines in any
 * language. All the bookkeeping is the reader's. A row names the slot of the KV cache that it was
 * written to, so a request that takes positions from a prefix cache inherits the rows, and the
 * plans, of whoever computed them. A position that is written again gets one more version. One that
 * is retracted, as a rejected draft is, was never there.
 *
 * Two runs in fp64 still differ in their last bits. So those write a sketch in place of each
 * fingerprint: one double that moves by about the row's relative error.
 *
 * A reader skips records of types that it does not know, so those can be added within a version. */
#ifndef DC_STREAM_H
#define DC_STREAM_H

#include "harness/recording/track.h"

#include <stdio.h>

#define DC_STREAM_MAGIC "DCRECORD"
#define DC_NO_ROW UINT64_MAX /* the fingerprint of a tap that a step did not have */
enum { DC_STREAM_VERSION = 1 };

typedef enum {
    DC_RECORD_END,
    DC_RECORD_GRAPH,   /* JSON */
    DC_RECORD_STEP,    /* dc_step_record, its distinct plans, and a uint16_t index by [tap][rank] */
    DC_RECORD_ROW,     /* dc_row_record and a uint64_t fingerprint by tap */
    DC_RECORD_INHERIT, /* dc_span_record */
    DC_RECORD_RETRACT, /* dc_span_record: the request's positions from there on */
    DC_RECORD_VALUES,  /* dc_values_record and that row of the next step, in fp32 */
    DC_RECORD_ANOMALY, /* dc_anomaly_record */
    DC_RECORD_DUMP = 1024, /* dc_dump_record and its elements. From here on, private to a build */
    DC_RECORD_AUDIT,       /* two dc_audit_stats: of the run, and of its focus */
    DC_RECORD_SCAN,        /* the dc_scan_history of the rows that follow */
} dc_record_type;

typedef struct {
    uint64_t type, size; /* `size` bytes follow, and then zeros up to a multiple of 8 */
} dc_record;

typedef struct {
    int32_t number, n_plans;
} dc_step_record;

typedef struct {
    int32_t request; /* -1 for a row that is kept only to be inherited */
    int32_t position, token;
    int32_t slot;        /* of the KV cache, or -1 if no request will inherit it */
    int32_t row, output; /* its place among the step's rows and outputs; -1 if it is no output */
} dc_row_record;

typedef struct {
    int32_t request, position, slot, count;
} dc_span_record;

typedef struct {
    int32_t tap, row;
} dc_values_record;

typedef struct {
    int32_t tap, request, position, rank;
    int32_t kind; /* 0: not finite; 1: ranks disagree */
} dc_anomaly_record;

/* A tensor that the audit hands over about a `topic`: its focus, or an op that it convicted. */
typedef struct {
    char topic[16], name[52];
    int32_t rows, width, element_size;
} dc_dump_record;

/* Writing. The caller checks the file for errors. */
void dc_stream_begin(FILE *file, const dc_graph *graph, dc_dtype dtype, int n_ranks);
void dc_stream_add(FILE *file, dc_record_type type, const void *head, size_t head_size,
                   const void *body, size_t body_size);
void dc_stream_add_step(FILE *file, int number, const dc_plan *plans, int n_taps_times_ranks);

/* Reading. A stream that opens has been checked whole. `fd` need not outlive it. */
typedef struct dc_recording dc_recording;
dc_status dc_recording_open(dc_recording **out, int fd, dc_error *err);
void dc_recording_free(dc_recording *recording); /* accepts NULL */

/* From now on, track i is that of the request numbers.at[i]. Takes the list over. */
void dc_recording_renumber(dc_recording *recording, dc_ints numbers);

dc_track dc_recording_track(dc_recording *recording, int request);

/* For the track of a run that captured every row: lets it stand in for a trace. */
void dc_recording_make_whole(dc_track *track);

/* The payload of the next record of that type after `previous`, a payload or NULL; or NULL. */
const void *dc_recording_next(const dc_recording *recording, dc_record_type type,
                              const void *previous);

/* The latest dump of that name about a topic, or NULL. Its elements follow it. */
const dc_dump_record *dc_recording_dump(const dc_recording *recording, const char *topic,
                                        const char *name);

#endif
