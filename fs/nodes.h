/* The rows of the tree, and the small functions that they name. For tree.c. */
#pragma once

#include "fs/tree.h"

extern const struct node_type node_types[];
extern const size_t node_type_count;
