#include "fs/json_end.h"

static bool is_preamble(char byte)
{
    return byte && strchr(" \t\r\n\xef\xbb\xbf", byte); /* space, or a byte-order mark */
}

static bool ends_at(struct json_end *end, char byte)
{
    if (end->in_string) {
        end->in_string = byte != '"' || end->escaped;
        end->escaped = byte == '\\' && !end->escaped;
        return byte == '\n';
    }
    if (byte == '{' || byte == '[') {
        end->depth++;
        return false;
    }
    if (!end->depth)
        return !is_preamble(byte);
    end->in_string = byte == '"';
    return !byte || ((byte == '}' || byte == ']') && --end->depth == 0);
}

bool json_has_ended(struct json_end *end, const struct buffer *text)
{
    while (end->scanned < text->size)
        if (ends_at(end, text->data[end->scanned++]))
            return true;
    return false;
}
