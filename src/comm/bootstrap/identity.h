// A group's bootstrap address, and this process's rank in it.
#ifndef HETRA_COMM_BOOTSTRAP_IDENTITY_H
#define HETRA_COMM_BOOTSTRAP_IDENTITY_H

#include "comm/wire/address.h"

// The name of an address's abstract socket, for this user.
typedef struct hetra_socket_name {
  char text[64];
} hetra_socket_name;

hetra_socket_name hetra_address_socket_name(hetra_address address);

typedef struct hetra_rank_info {
  hetra_address address;
  int32_t rank, size;
  uint64_t host_id;  // equal for the ranks of one host
  // The rank that listens. A subgroup's is its lowest member, on whom all agree even if they list
  // the members differently.
  int32_t root;
  const int32_t *members;  // a subgroup's, as ranks of its parent; otherwise NULL
} hetra_rank_info;

// Gives an id that is equal for ranks of one user that can share memory and give the same `name`. A
// NULL name stands for the variable HETRA_HOST.
HETRA_MUST_CHECK hetra_status hetra_host_id(const char *name, uint64_t *host_id);

// Hashes of a subgroup's members: as a set, and as a list.
uint64_t hetra_rank_info_set(const hetra_rank_info *info);
uint64_t hetra_rank_info_order(const hetra_rank_info *info);

// Derives an address from `outer`, a different one for each value of `bytes`.
hetra_address hetra_address_within(hetra_address outer, const void *bytes, size_t size);

// Refuses an id that is not one, or that was made on a host out of reach or by another user.
HETRA_MUST_CHECK hetra_status hetra_address_from_id(const hetra_group_id *id,
                                                    hetra_address *address);

// Reads the launcher's variables. If they say that the job is on several hosts, `spread` gets the
// name of the one that does; otherwise NULL. The address is zero if nothing tells the job from
// others.
HETRA_MUST_CHECK hetra_status hetra_rank_info_from_launcher(hetra_rank_info *info,
                                                            const char **spread);

// Follows the cause in the message of each HETRA_ERROR_NO_TRANSPORT.
#define HETRA_NO_TRANSPORT_ADVICE                                                                \
  "; they share no memory, so start them with mpirun and have Hetra's MPI transport installed, " \
  "give them a transport with hetra_group_create_with_transport, or put them all on one host "   \
  "and in one network namespace"

#define HETRA_ONE_USER_ADVICE "; ranks that share memory must be of one user"

#endif
