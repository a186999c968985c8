/* When lanes count as having time to spare. */
#include "core/worker/slack.h"
#include "core/base/system.h"
#include "tests/unit/checks.h"

static void note_pieces(unsigned count, uint64_t percent_waited)
{
    while (count--)
        slack_note(MILLISECOND / 2, MILLISECOND / 200 * percent_waited);
}

Test(slack, follows_the_share_of_time_that_lanes_wait)
{
    cr_assert_not(lanes_have_slack());
    note_pieces(200, 50);
    cr_assert(lanes_have_slack());
    note_pieces(1, 0);
    cr_assert(lanes_have_slack(), "one slow piece is no change");
    note_pieces(200, 10);
    cr_assert_not(lanes_have_slack());
}

Test(slack, a_long_stall_is_soon_forgotten)
{
    slack_note(3600 * SECOND, 3600 * SECOND);
    note_pieces(100, 0);
    cr_assert_not(lanes_have_slack());
    slack_note(3600 * SECOND, 0);
    note_pieces(100, 50);
    cr_assert(lanes_have_slack());
}
