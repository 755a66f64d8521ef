/* port.h: a server takes from a moment to many minutes to open its port. Until then the port looks
 * free, and two checks could each take the other's server for their own. So they claim it first. */
#ifndef DC_PORT_H
#define DC_PORT_H

#include <stdbool.h>

/* A claim is a descriptor, or -1 for none. It holds against all of detcheck on this host's network
 * until it is closed. False if another has it. */
bool dc_claim_host_of(int *claim, const char *url);

/* On the loopback interface, and claimed. */
int dc_free_port(int *claim);

#endif
