// Where a group meets, and which rank this is.
#ifndef HETRA_COMM_IDENTITY_H
#define HETRA_COMM_IDENTITY_H

#include "base/common.h"
#include "hetra/group.h"

typedef struct hetra_venue {
  uint64_t key[2];
} hetra_venue;

// The name of a venue's abstract socket, for this user.
typedef struct hetra_address {
  char text[64];
} hetra_address;

hetra_address hetra_venue_address(hetra_venue venue);

typedef struct hetra_seat {
  hetra_venue venue;
  int32_t rank, size;
  uint64_t site;  // equal for the ranks of one host
  // The rank that listens. A subgroup's is its lowest member, on whom all agree even if they list
  // the members differently.
  int32_t host;
  const int32_t *members;  // a subgroup's, as ranks of its parent; otherwise NULL
} hetra_seat;

// Equal for ranks of one user that can share memory and give the same name. NULL stands for
// HETRA_HOST.
HETRA_MUST_CHECK hetra_status hetra_site(const char *name, uint64_t *site);

// Hashes of a subgroup's members: as a set, and as a list.
uint64_t hetra_seat_set(const hetra_seat *seat);
uint64_t hetra_seat_order(const hetra_seat *seat);

// A venue of its own for each value of `bytes`.
hetra_venue hetra_venue_within(hetra_venue outer, const void *bytes, size_t size);

// Refuses an id that is not one, or that was made on a host out of reach or by another user.
HETRA_MUST_CHECK hetra_status hetra_venue_from_id(const hetra_group_id *id, hetra_venue *venue);

// From the launcher's variables. If they say that the job is on several hosts, `spread` gets the
// name of the one that does; otherwise NULL. The venue is zero if nothing tells the job from
// others.
HETRA_MUST_CHECK hetra_status hetra_seat_from_launcher(hetra_seat *seat, const char **spread);

// Follows the cause in the message of each HETRA_ERROR_NO_TRANSPORT.
#define HETRA_NO_TRANSPORT_ADVICE                                                                \
  "; they share no memory, so start them with mpirun and have Hetra's MPI transport installed, " \
  "give them a transport with hetra_group_create_with_transport, or put them all on one host "   \
  "and in one network namespace"

#define HETRA_ONE_USER_ADVICE "; ranks that share memory must be of one user"

#endif
