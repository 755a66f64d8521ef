/* member.h: one of the processes that mpirun starts for a job. Each plays the whole job, step for
 * step with the others, and computes one rank of it. Rank 0 reads an order from standard input and
 * answers on the wire, so they need share no file with whoever asked. */
#ifndef DC_MEMBER_H
#define DC_MEMBER_H

#include "harness/target/job.h"

/* Of this program's own file. */
dc_status dc_member_program_hash(dc_hash *out, dc_error *err);

/* A member refuses it unless its own program and model have these hashes. */
json_t *dc_member_order(const dc_job *job, const dc_hash *program, const dc_hash *model);

int dc_member_main(void); /* `detcheck rank`; returns the exit status */

#endif
