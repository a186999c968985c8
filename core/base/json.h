/* Jansson, with allocation and text handled the way the rest of the program does. Any thread. */
#pragma once

#include <jansson.h>

#include "core/base/buffer.h"

/* Makes Jansson exit when out of memory. Call once, before any other JSON call. */
void json_setup(void);

/* A JSON string for any bytes. Invalid UTF-8 becomes the text \xNN. */
json_t *json_text(const char *text);
json_t *json_text_or_null(const char *text); /* null for "" */
/* The string under `key`, or "". */
const char *json_text_at(const json_t *object, const char *key);
/* The integer under `key`, or 0. */
uint64_t json_u64_at(const json_t *object, const char *key);
static inline void json_set_u64(json_t *object, const char *key, uint64_t value)
{
    json_object_set_new(object, key, json_integer((json_int_t)value));
}

/* Appends `value` and releases it. */
void json_print(struct buffer *out, json_t *value, size_t flags);
/* Appends a quoted string, for documents too large to build as a tree first. */
void json_quote(struct buffer *out, const char *text, size_t length);
