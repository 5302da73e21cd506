#include "channel/channel.h"

size_t channel_place(struct channel *channel, char *body) {
    size_t owners = ((size_t)channel->lanes + channel->desks) * sizeof(i64);
    size_t hint_at = (owners + 63) / 64 * 64, desks_at = hint_at + 64;
    size_t lanes_at = desks_at + channel->desks * sizeof(struct desk);
    if (body) {
        channel->clients = (_Atomic i64 *)body;
        channel->servers = channel->clients + channel->lanes;
        channel->next_lane = (_Atomic i64 *)(body + hint_at);
        channel->desk = (struct desk *)(body + desks_at);
        channel->lane = (struct lane *)(body + lanes_at);
    }
    return lanes_at + channel->lanes * sizeof(struct lane);
}
