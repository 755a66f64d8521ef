/* cluster.h: `engine.hosts` and `engine.mpirun`, and the command line that they make. */
#ifndef DC_CLUSTER_H
#define DC_CLUSTER_H

#include "harness/scenario/node.h"

/* Lists of words, borrowed from the scenario; NULL where there are none. */
typedef struct {
    const dc_node *hosts, *arguments;
} dc_cluster;

/* For the table of settings. Each `field` is one of those two. */
dc_status dc_cluster_read_hosts(void *field, const dc_node *value, dc_error *err);
dc_status dc_cluster_read_arguments(void *field, const dc_node *value, dc_error *err);
json_t *dc_cluster_to_json(const void *field);

/* Starts `program rank` so many times. NULL ends it, and the caller frees it. */
dc_strings dc_cluster_argv(const dc_cluster *cluster, int n_ranks, const char *program);

#endif
