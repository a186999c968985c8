#include "core/worker/slack.h"

#include <stdatomic.h>

#include "core/base/system.h"

/* There is slack while lanes wait for more than this share of their time. */
enum { PERCENT = 30 };
/* Bounds the balance, so that a change shows within a few pieces for each lane. */
#define MEMORY ((int64_t)(5 * MILLISECOND))

static _Atomic int64_t balance;

void slack_note(uint64_t spent, uint64_t waited)
{
    /* Two lanes may lose one another's note, which does no harm. */
    int64_t sum = balance + (int64_t)waited - (int64_t)(spent / 100 * PERCENT);
    atomic_store_explicit(&balance, MAX(-MEMORY, MIN(sum, MEMORY)), memory_order_relaxed);
}

bool lanes_have_slack(void)
{
    return balance > 0;
}
