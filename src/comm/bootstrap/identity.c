#include "comm/bootstrap/identity.h"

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
  hetra_address address;
  uint64_t user;  // if it has a host
  uint64_t unused[9];
  uint64_t checksum;  // a rank with a damaged id would wait at the wrong address
} id_fields;

static_assert(sizeof(id_fields) == sizeof(hetra_group_id), "an id is its fields");

static uint64_t checksum_of(const id_fields *fields) {
  return hetra_hash(HETRA_HASH_START, fields, offsetof(id_fields, checksum));
}

hetra_address hetra_address_within(hetra_address outer, const void *bytes, size_t size) {
  uint64_t first = hetra_hash(hetra_hash(HETRA_HASH_START, &outer, sizeof outer), bytes, size);
  return (hetra_address){{first, hetra_hash(first ^ outer.key[1], bytes, size)}};
}

hetra_socket_name hetra_address_socket_name(hetra_address address) {
  hetra_socket_name socket_name;
  snprintf(socket_name.text, sizeof socket_name.text, "hetra/%u/%016" PRIx64 "%016" PRIx64,
           hetra_user_id(), address.key[0], address.key[1]);
  return socket_name;
}

hetra_status hetra_host_id(const char *name, uint64_t *host_id) {
  if (!name || !*name) name = hetra_config_text("HETRA_HOST");
  size_t length = name ? (size_t)hetra_config_length(name) : 0;
  uint32_t user = hetra_user_id();
  uint64_t host;
  HETRA_TRY(hetra_host_token(&host));
  *host_id = hetra_hash(hetra_hash(host, &user, sizeof user), name, length);
  return HETRA_OK;
}

uint64_t hetra_rank_info_set(const hetra_rank_info *info) {
  bool is_member[HETRA_MAX_GROUP_SIZE] = {0};
  for (int32_t i = 0; info->members && i < info->size; i++) is_member[info->members[i]] = true;
  return hetra_hash(HETRA_HASH_START, is_member, sizeof is_member);
}

uint64_t hetra_rank_info_order(const hetra_rank_info *info) {
  size_t size = info->members ? (size_t)info->size * sizeof *info->members : 0;
  return hetra_hash(HETRA_HASH_START, info->members, size);
}

static void write_id(uint64_t host, hetra_address address, hetra_group_id *id) {
  id_fields fields = {ID_MAGIC, ID_VERSION, host, address, host ? hetra_user_id() : 0};
  fields.checksum = checksum_of(&fields);
  memcpy(id->bytes, &fields, sizeof fields);
}

hetra_status hetra_group_id_create(hetra_group_id *id) {
  HETRA_REQUIRE(id);
  hetra_address address;
  HETRA_TRY(hetra_entropy(&address, sizeof address));
  uint64_t host;
  HETRA_TRY(hetra_host_token(&host));
  write_id(host, address, id);
  return HETRA_OK;
}

hetra_status hetra_group_id_from_name(const char *name, hetra_group_id *id) {
  HETRA_REQUIRE(name);
  HETRA_REQUIRE(id);
  write_id(0, hetra_address_within((hetra_address){0}, name, strlen(name)), id);
  return HETRA_OK;
}

hetra_status hetra_address_from_id(const hetra_group_id *id, hetra_address *address) {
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
  // A rank that cannot identify its host goes on to the bootstrap, which tells its peers why.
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
  *address = fields.address;
  return HETRA_OK;
}
