/* The one way to fail: a negative errno, and one line that names the thing and the cause.
 * Also the log. Any thread. */
#pragma once

#include "core/base/util.h"

struct error {
    int code; /* a negative errno, or 0 */
    char text[2044];
};

/* Bytes that are not printable UTF-8 are escaped, so the text is always one line.
 * The arguments may point into `error` itself, to wrap its text. */
void error_set(struct error *error, int code, const char *pattern, ...) PRINTF(3);

/* Sets `error` and evaluates to -errnum, which is negative even if errnum is 0. */
#define FAIL(error, errnum, ...)                                                                   \
    __extension__({                                                                                \
        int errnum_ = (errnum);                                                                    \
        int code_ = errnum_ > 0 ? -errnum_ : -EIO;                                                 \
        error_set(error, code_, __VA_ARGS__);                                                      \
        if (code_ >= 0)                                                                            \
            __builtin_unreachable();                                                               \
        code_;                                                                                     \
    })

/* Returns a negative result to the caller. */
#define TRY(call)                                                                                  \
    do {                                                                                           \
        int tried_ = (call);                                                                       \
        if (tried_ < 0)                                                                            \
            return tried_;                                                                         \
    } while (0)

static inline void error_clear(struct error *error)
{
    error->code = 0;
    error->text[0] = '\0';
}

/* Logs to stderr, or to syslog in processes below one that called log_to_syslog(). */
void log_line(const char *pattern, ...) PRINTF(1);
void log_to_syslog(void);
