/* work.h: the inside of a worker, which does the jobs that handover.h brings it. */
#ifndef DC_WORK_H
#define DC_WORK_H

int dc_worker_main(void); /* returns the exit status */

#endif
