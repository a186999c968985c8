/* The files that describe the whole mount. */
#pragma once

#include "core/base/buffer.h"
#include "core/service/item.h"

void report_list(struct buffer *out);
void report_census(struct buffer *out);
void report_metrics(struct buffer *out);
void report_event(const struct item *item, bool with_reason, struct buffer *out);
