// Splitting a group: the ranks learn each other's colors and keys, and then form subgroups.
#include "comm/cpu/routing.h"
#include "hetra/collectives.h"

typedef struct choice {
  int32_t color, key;
} choice;

static hetra_status gather_choices(hetra_group *parent, choice mine, choice *all) {
  hetra_view input = hetra_view_1d(&mine, HETRA_I32, 2);
  hetra_view output = hetra_view_2d(all, HETRA_I32, parent->channel.size, 2);
  hetra_stream *stream;
  HETRA_TRY(hetra_host_stream(hetra_current_device(), &stream));
  input.device = output.device = stream->device;
  hetra_operands operands;
  operands.count = 0;
  HETRA_TRY(hetra_operands_add(&operands, "input", &input, HETRA_READ));
  HETRA_TRY(hetra_operands_add(&operands, "output", &output, HETRA_WRITE));
  hetra_routing routing = {{.collective = HETRA_COLLECTIVE_SPLIT},
                           {HETRA_CUT_EVERYONE, &input},
                           {HETRA_CUT_PARTS, &output}};
  return hetra_routing_submit(parent, &routing, &operands, stream);
}

hetra_status hetra_group_split(hetra_group *parent, int32_t color, int32_t key,
                               const hetra_group_options *options, hetra_group **group) {
  HETRA_REQUIRE(parent);
  HETRA_REQUIRE(group);
  if (color < 0 && color != HETRA_NO_COLOR) {
    return HETRA_INVALID("color is %d; it must be HETRA_NO_COLOR or from 0 up", color);
  }
  choice all[HETRA_MAX_GROUP_SIZE];
  HETRA_TRY(gather_choices(parent, (choice){color, key}, all));
  if (color == HETRA_NO_COLOR) {
    *group = NULL;
    return HETRA_OK;
  }
  // An insertion sort, which leaves equal keys in rank order.
  int32_t members[HETRA_MAX_GROUP_SIZE], size = 0;
  for (int32_t rank = 0; rank < parent->channel.size; rank++) {
    if (all[rank].color != color) continue;
    int32_t i = size++;
    for (; i > 0 && all[members[i - 1]].key > all[rank].key; i--) members[i] = members[i - 1];
    members[i] = rank;
  }
  return hetra_group_create_subgroup(parent, size, members, options, group);
}
