#include "core/manifest/lines.h"

#include <strings.h>

#include "core/base/text.h"

enum line_kind manifest_line_kind(const char *line, size_t length)
{
    const char *end = line + length;
    if (length >= 3)
        line = skip_byte_order_mark(line);
    while (line < end && *line && strchr(" \t\r", *line))
        line++;
    while (end > line && end[-1] && strchr(" \t\r\n", end[-1]))
        end--;
    if (line == end || *line == '#')
        return LINE_BLANK;
    return end - line == 3 && strncasecmp(line, "run", 3) == 0 ? LINE_RUN : LINE_OTHER;
}

struct lines lines_over(char *text, size_t size)
{
    return (struct lines){text, text + size};
}

static int check_line(const char *line, size_t length, struct error *error)
{
    if (memchr(line, '\0', length))
        return FAIL(error, EINVAL, "it holds a NUL byte; save it as UTF-8 text, not UTF-16");
    const char *cr = memchr(line, '\r', length);
    if (cr && cr[strspn(cr, " \t\r")])
        return FAIL(error, EINVAL, "it holds a carriage return; end lines with LF or CRLF");
    if (length > MAX_LINE_BYTES)
        return FAIL(error, EINVAL, "it is longer than the limit of %d bytes", MAX_LINE_BYTES);
    return 0;
}

int lines_next(struct lines *lines, char **line, struct error *error)
{
    while (lines->at < lines->end) {
        char *start = lines->at, *newline = memchr(start, '\n', (size_t)(lines->end - start));
        size_t length = (size_t)((newline ? newline : lines->end) - start);
        lines->at = newline ? newline + 1 : lines->end;
        lines->number++;
        while (length && start[length - 1] == '\r')
            length--;
        start[length] = '\0';
        TRY(check_line(start, length, error));
        if (manifest_line_kind(start, length) != LINE_BLANK) {
            *line = (char *)skip_byte_order_mark(start);
            *line += strspn(*line, " \t");
            return 1;
        }
    }
    return 0;
}
