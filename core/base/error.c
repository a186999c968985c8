#include "core/base/error.h"

#include <stdarg.h>
#include <syslog.h>

#include "core/base/text.h"

#define SYSLOG_VARIABLE "SHARDFS_SYSLOG"

static void format_line(struct error *error, const char *pattern, va_list arguments)
{
    char *raw = format_list(pattern, arguments);
    AUTO_BUFFER line = {0};
    text_escape(&line, raw);
    free(raw);

    const char *text = buffer_text(&line);
    if (line.size < sizeof(error->text)) {
        SET_TEXT(error->text, "%s", text);
        return;
    }
    /* The thing comes first and the cause last, so the cut is in the middle. */
    size_t keep = sizeof(error->text) / 2 - 8;
    int head = (int)utf8_start(text, keep);
    SET_TEXT(error->text, "%.*s...%s", head, text, text + utf8_start(text, line.size - keep));
}

void error_set(struct error *error, int code, const char *pattern, ...)
{
    va_list arguments;
    va_start(arguments, pattern);
    format_line(error, pattern, arguments);
    va_end(arguments);
    error->code = code;
}

void log_line(const char *pattern, ...)
{
    struct error line;
    va_list arguments;
    va_start(arguments, pattern);
    format_line(&line, pattern, arguments);
    va_end(arguments);
    if (getenv(SYSLOG_VARIABLE))
        syslog(LOG_DAEMON | LOG_INFO, "%s", line.text);
    else
        fprintf(stderr, "shardfs: %s\n", line.text);
}

void log_to_syslog(void)
{
    setenv(SYSLOG_VARIABLE, "1", 1);
}
