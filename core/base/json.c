#include "core/base/json.h"

#include "core/base/text.h"

static void *allocate_for_jansson(size_t size)
{
    return reallocate(NULL, size, 1);
}

void json_setup(void)
{
    json_set_alloc_funcs(allocate_for_jansson, free);
}

json_t *json_text(const char *text)
{
    json_t *string = json_string(text);
    if (string)
        return string;
    AUTO_BUFFER escaped = {0};
    text_escape(&escaped, text);
    return json_string(buffer_text(&escaped));
}

json_t *json_text_or_null(const char *text)
{
    return *text ? json_text(text) : json_null();
}

const char *json_text_at(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

uint64_t json_u64_at(const json_t *object, const char *key)
{
    return (uint64_t)json_integer_value(json_object_get(object, key));
}

static int append(const char *data, size_t size, void *out)
{
    buffer_add(out, data, size);
    return 0;
}

void json_print(struct buffer *out, json_t *value, size_t flags)
{
    json_dump_callback(value, append, out, flags | JSON_ENCODE_ANY);
    json_decref(value);
}

void json_quote(struct buffer *out, const char *text, size_t length)
{
    buffer_puts(out, "\"");
    size_t plain = 0; /* start of the run that needs no escape */
    for (size_t at = 0; at < length;) {
        uint8_t byte = (uint8_t)text[at];
        int width = byte < 0x80 ? 1 : utf8_length(text + at, length - at);
        if (width > 0 && byte >= ' ' && byte != '"' && byte != '\\') {
            at += (size_t)width;
            continue;
        }
        buffer_add(out, text + plain, at - plain);
        if (width < 0)
            buffer_printf(out, "\\\\x%02x", byte);
        else if (byte < ' ')
            buffer_printf(out, "\\u%04x", byte);
        else
            buffer_printf(out, "\\%c", byte);
        plain = ++at;
    }
    buffer_add(out, text + plain, length - plain);
    buffer_puts(out, "\"");
}
