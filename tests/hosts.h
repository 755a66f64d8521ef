/* hosts.h: machines for mpirun, made of namespaces that have no names and end with the test. */
#ifndef DC_HOSTS_H
#define DC_HOSTS_H

/* NULL if the call below it can be made; otherwise why not. */
const char *why_no_mpi(void);

/* Keeps Open MPI to loopback and shared memory, in a network of the test's own if it can have one,
 * and makes the test the reaper of all that it starts. */
void use_one_host(void);

/* The test moves to the host "near". mpirun reaches "far" through ./agent in place of ssh, and the
 * two are joined only by a veth pair. Each has its own /dev/shm and its own ./private. */
const char *why_no_second_host(void);
void use_two_hosts(void);

#endif
