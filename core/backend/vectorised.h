/* Marks a function whose loops are compiled for several vector widths, and chosen at start-up. */
#pragma once

/* The choice would be made before ThreadSanitizer has started. */
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
#define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORISED
#endif
