#include "comm/identity.h"

#include <stdio.h>

#include "base/os/config.h"
#include "base/os/process.h"

#define ID_MAGIC "hetra-id"
#define ID_VERSION 1

// What the bytes of a hetra_group_id hold.
typedef struct id_fields {
  char magic[8];
  uint64_t version;
  uint64_t host;  // 0: any
  hetra_venue venue;
  uint64_t user;  // if it has a host
  uint64_t unused[9];
  uint64_t checksum;  // a rank with a damaged id would wait where nobody comes
} id_fields;

static_assert(sizeof(id_fields) == sizeof(hetra_group_id), "an id is its fields");

static uint64_t checksum_of(const id_fields *fields) {
  return hetra_hash(HETRA_HASH_START, fields, offsetof(id_fields, checksum));
}

hetra_venue hetra_venue_within(hetra_venue outer, const void *bytes, size_t size) {
  uint64_t first = hetra_hash(hetra_hash(HETRA_HASH_START, &outer, sizeof outer), bytes, size);
  return (hetra_venue){{first, hetra_hash(first ^ outer.key[1], bytes, size)}};
}

hetra_address hetra_venue_address(hetra_venue venue) {
  hetra_address address;
  snprintf(address.text, sizeof address.text, "hetra/%u/%016" PRIx64 "%016" PRIx64, hetra_user_id(),
           venue.key[0], venue.key[1]);
  return address;
}

hetra_status hetra_site(const char *name, uint64_t *site) {
  if (!name || !*name) name = hetra_config_text("HETRA_HOST");
  size_t length = name ? (size_t)hetra_config_length(name) : 0;
  uint32_t user = hetra_user_id();
  uint64_t host;
  HETRA_TRY(hetra_host_token(&host));
  *site = hetra_hash(hetra_hash(host, &user, sizeof user), name, length);
  return HETRA_OK;
}

uint64_t hetra_seat_set(const hetra_seat *seat) {
  bool is_member[HETRA_MAX_GROUP_SIZE] = {0};
  for (int32_t i = 0; seat->members && i < seat->size; i++) is_member[seat->members[i]] = true;
  return hetra_hash(HETRA_HASH_START, is_member, sizeof is_member);
}

uint64_t hetra_seat_order(const hetra_seat *seat) {
  size_t size = seat->members ? (size_t)seat->size * sizeof *seat->members : 0;
  return hetra_hash(HETRA_HASH_START, seat->members, size);
}

static void write_id(uint64_t host, hetra_venue venue, hetra_group_id *id) {
  id_fields fields = {ID_MAGIC, ID_VERSION, host, venue, host ? hetra_user_id() : 0};
  fields.checksum = checksum_of(&fields);
  memcpy(id->bytes, &fields, sizeof fields);
}

hetra_status hetra_group_id_create(hetra_group_id *id) {
  HETRA_REQUIRE(id);
  hetra_venue venue;
  HETRA_TRY(hetra_entropy(&venue, sizeof venue));
  uint64_t host;
  HETRA_TRY(hetra_host_token(&host));
  write_id(host, venue, id);
  return HETRA_OK;
}

hetra_status hetra_group_id_from_name(const char *name, hetra_group_id *id) {
  HETRA_REQUIRE(name);
  HETRA_REQUIRE(id);
  write_id(0, hetra_venue_within((hetra_venue){0}, name, strlen(name)), id);
  return HETRA_OK;
}

hetra_status hetra_venue_from_id(const hetra_group_id *id, hetra_venue *venue) {
  id_fields fields;
  memcpy(&fields, id->bytes, sizeof fields);
  if (memcmp(fields.magic, ID_MAGIC, sizeof fields.magic) != 0) {
    return HETRA_INVALID("the group id did not come from hetra_group_id_create or _from_name");
  }
  if (fields.version != ID_VERSION) {
    return HETRA_FAIL(HETRA_ERROR_INCOMPATIBLE,
                      "the group id has version %" PRIu64 " and this library reads version %d",
                      fields.version, ID_VERSION);
  }
  if (fields.checksum != checksum_of(&fields)) {
    return HETRA_INVALID("the group id has been damaged; copy all of its %zu bytes", sizeof *id);
  }
  // A rank that cannot tell goes to the meeting, where the others can hear of its trouble.
  uint64_t host;
  if (fields.host && hetra_host_token(&host) == HETRA_OK && fields.host != host) {
    return HETRA_FAIL(HETRA_ERROR_NO_TRANSPORT,
                      "this rank and the one that made the group id are on different "
                      "hosts" HETRA_NO_TRANSPORT_ADVICE);
  }
  if (fields.host && fields.user != hetra_user_id()) {
    return HETRA_INVALID("the group id was made by user %" PRIu64
                         " and this rank is user %u" HETRA_ONE_USER_ADVICE,
                         fields.user, hetra_user_id());
  }
  *venue = fields.venue;
  return HETRA_OK;
}
