/* status.h: how failures travel. The code that meets one describes it in a dc_error, callers add
 * context on the way up, and only the command line prints it. */
#ifndef DC_STATUS_H
#define DC_STATUS_H

#define DC_SWAP(a, b)                \
    do {                             \
        __typeof__(a) swapped = (a); \
        (a) = (b);                   \
        (b) = swapped;               \
    } while (0)
#define DC_COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))
#define DC_MIN(a, b) ((a) < (b) ? (a) : (b))
#define DC_MAX(a, b) ((a) > (b) ? (a) : (b))
#define DC_CEIL_DIV(a, b) (((a) + (b)-1) / (b))
#define DC_ROUND_UP(a, b) (DC_CEIL_DIV(a, b) * (b))
#define DC_PRINTF(format_at, args_at) __attribute__((format(printf, format_at, args_at)))

typedef enum {
    DC_OK = 0,
    DC_ERROR,
    DC_NOT_FOUND,   /* an error too, unless the caller can do without the thing */
    DC_UNSUPPORTED, /* an error too: the input may be sound, and another program may take it */
} dc_status;

typedef struct {
    char message[1024];
} dc_error;

/* The arguments may point into err->message, which is how a caller adds context. */
void dc_error_set(dc_error *err, const char *format, ...) DC_PRINTF(2, 3);

/* `return dc_fail(err, "...")`. A macro, so that static analysis sees the value. */
#define dc_fail(err, ...) (dc_error_set(err, __VA_ARGS__), DC_ERROR)

/* Returns a failure to the caller at once. For functions that have nothing to release. */
#define DC_TRY(call)                        \
    do {                                    \
        dc_status tried_ = (call);          \
        if (tried_ != DC_OK) return tried_; \
    } while (0)

#endif
