/* platform.h: which GPUs a test sees. It starts with none. Both its own process and those that it
 * starts are affected, and it can choose once. */
#ifndef DC_PLATFORM_H
#define DC_PLATFORM_H

#include <stdbool.h>

#ifdef DC_HAVE_CUBLAS
#define HAS_CUBLAS true
#else
#define HAS_CUBLAS false
#endif
#ifdef DC_HAVE_NCCL
#define HAS_NCCL true
#else
#define HAS_NCCL false
#endif

void hide_gpus(void);
void use_simulator(void);
void use_hardware(void);

/* NULL if it is there; otherwise why not. */
const char *why_no_simulator(void);
const char *why_no_hardware(int *n_gpus);

#endif
