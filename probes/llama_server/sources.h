/* sources.h: where in the model's file each weight came from. The CPU back end repacks quantised
 * weights for its kernels, and cannot give them back. But llama.cpp hands them over straight from
 * the mapped file, unless it runs with --no-mmap. The caller holds the probe's lock. */
#ifndef DC_LLAMA_SOURCES_H
#define DC_LLAMA_SOURCES_H

#include <stdbool.h>
#include <stddef.h>

/* The tensor was filled from `bytes`. This never fails: it leaves the source unknown. */
void dc_source_note(const void *tensor, const void *bytes, size_t size);
void dc_sources_forget(void);

bool dc_source_is_known(const void *tensor, size_t size);
void dc_source_read(void *out, const void *tensor, size_t offset, size_t size);

#endif
