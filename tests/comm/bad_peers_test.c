// What is not a rank of the group, at its rendezvous or on its transport: strays, crowds, other
// users and other versions. Timeouts are the default, so a rank left waiting fails its test.
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "comm/net/frame.h"
#include "support/mock_peer.h"
#include "support/ranks.h"

#define CROWD 100
#define OTHER_USER 65534
#define OTHER_VERSION UINT64_C(0x0009000800070006)
#define BOTH_VERSIONS "Hetra 9.8.7 (protocol 6)", "has " HETRA_VERSION_STRING " (protocol"

static hetra_socket_name address_of(const member *self) {
  hetra_address address;
  assert_ok(hetra_address_from_id(&self->id, &address));
  return hetra_address_socket_name(address);
}

static int keep_calling(hetra_socket_name address) {
  for (double deadline = wall_seconds() + 60;; sleep_for(1e-3)) {
    int connection = mock_connect(address);
    if (connection >= 0) return connection;
    assert_that(wall_seconds() < deadline, "nobody listens at @%s", address.text);
  }
}

static void form_and_work(member *self) {
  assert_ok(create_group(self));
  assert_group_works(self->group);
}

static void run_pair(void (*body)(member *self)) {
  run_ranks((job){body, 2, .processes = true, .ungrouped = true, .context = shared_zeroed(256)});
}

static void assert_turned_away(int connection) {
  assert_int_equal(mock_receive(connection, true).kind, 0);
  close(connection);
}

// ---- Strays and crowds

static void send_strays(hetra_socket_name address) {
  struct {
    hetra_local_message word;
    char more;
  } hello = {mock_message(1, 2, HETRA_LOCAL_HELLO)};
  hetra_local_message go = mock_message(1, 2, HETRA_LOCAL_GO),
                      outsider = mock_message(2, 2, HETRA_LOCAL_HELLO);
  hetra_local_message damaged = hello.word;
  damaged.stamp.version++;
  const char request[] = "GET / HTTP/1.1\r\n\r\n";
  const struct {
    const void *bytes;
    size_t size;
    int descriptors;
  } strays[] = {{request, 0},
                {request, sizeof request},
                {request, sizeof request, MOST_PASSED_DESCRIPTORS},
                {&hello, sizeof(hetra_stamp), 2},
                {&hello, sizeof(hetra_local_message) - 1, 2},
                {&hello, sizeof(hetra_local_message) + 1, 2},
                {&hello, sizeof(hetra_local_message), 0},
                {&hello, sizeof(hetra_local_message), 1},
                {&go, sizeof go, 2},
                {&outsider, sizeof outsider, 2},
                {&damaged, sizeof damaged, 2}};
  FOR_EACH (stray, strays) {
    trying("stray %td", stray - strays);
    int connection = keep_calling(address);
    assert_true(mock_send(connection, stray->bytes, stray->size, stray->descriptors));
    assert_turned_away(connection);
  }
}

static void follow_strays(member *self) {
  int descriptors = count_entries("/proc/self/fd");
  if (self->rank == 1) send_strays(address_of(self));
  form_and_work(self);
  leave_group(self);
  assert_int_equal(count_entries("/proc/self/fd"), descriptors);
}

TEST(garbage_and_damaged_greetings_are_turned_away_and_the_group_forms) { run_pair(follow_strays); }

static void follow_a_silent_crowd(member *self) {
  int crowd[CROWD] = {0};
  if (self->rank == 1)
    FOR_EACH (each, crowd) *each = keep_calling(address_of(self));
  form_and_work(self);
  if (self->rank == 1)
    FOR_EACH (each, crowd) assert_turned_away(*each);
}

TEST(silent_connections_do_not_hold_a_group_up) { run_pair(follow_a_silent_crowd); }

static void host_with_few_descriptors(member *self) {
  struct rlimit usual;
  assert_int_equal(getrlimit(RLIMIT_NOFILE, &usual), 0);
  struct rlimit tight = {(rlim_t)count_entries("/proc/self/fd") + 24, usual.rlim_max};
  if (self->rank == 0) assert_int_equal(setrlimit(RLIMIT_NOFILE, &tight), 0);
  follow_a_silent_crowd(self);
}

TEST(silent_connections_cannot_use_up_the_descriptors_of_rank_0) {
  run_pair(host_with_few_descriptors);
}

static bool await_the_queue(void *stage) {
  atomic_compare_exchange_strong((atomic_int *)stage, &(int){0}, 1);
  await_count(stage, 2);
  return false;
}

// Rank 0 stands still until a greeting and a crowd behind it are all waiting.
static void lead_a_crowd(member *self) {
  atomic_int *stage = self->context;
  if (self->rank == 0) {
    self->job.options.interrupt = await_the_queue;
    self->job.options.interrupt_context = stage;
    assert_fails(create_group(self), HETRA_ERROR_PEER_DIED, "rank 1");
    return;
  }
  await_count(stage, 1);
  int client = keep_calling(address_of(self)), crowd[CROWD];
  hetra_local_message hello = mock_message(1, 2, HETRA_LOCAL_HELLO);
  assert_true(mock_send(client, &hello, sizeof hello, 2));
  FOR_EACH (each, crowd) *each = keep_calling(address_of(self));
  *stage = 2;
  assert_int_equal(mock_receive(client, true).kind, HETRA_LOCAL_WELCOME);
}

TEST(a_crowd_behind_a_rank_does_not_push_it_out) { run_pair(lead_a_crowd); }

static void join_through_a_flood(member *self) {
  atomic_int *formed = self->context;
  if (self->rank == 3) {
    hetra_socket_name address = address_of(self);
    for (close(keep_calling(address)), plain_barrier(self); *formed < 3;) {
      int connection = mock_connect(address);
      if (connection >= 0) close(connection);
    }
    return;
  }
  if (self->rank == 0) ++*self->arrivals;  // it cannot wait, since the flood waits for it
  if (self->rank > 0) plain_barrier(self);
  assert_ok(hetra_group_create_with_id(&self->id, self->rank, 3, NULL, &self->group));
  ++*formed;
  assert_group_works(self->group);
}

TEST(a_group_forms_while_connections_keep_coming) {
  run_ranks((job){join_through_a_flood, 4, .ungrouped = true,
                  .context = shared_zeroed(sizeof(atomic_int))});
}

static int count_network_sockets(void) {
  int count = 0;
  for (int descriptor = 0; descriptor < 256; descriptor++) {
    int domain = AF_UNIX;
    getsockopt(descriptor, SOL_SOCKET, SO_DOMAIN, &domain, &(socklen_t){sizeof domain});
    count += domain != AF_UNIX;
  }
  return count;
}

static bool look_at_sockets(void *count) {
  *(int *)count = count_network_sockets();
  return true;
}

static void be_looked_at(member *self) {
  int count = -1;
  self->job.options.interrupt = look_at_sockets;
  self->job.options.interrupt_context = &count;
  assert_fails(hetra_group_create_with_id(&self->id, 0, 2, &self->job.options, &self->group),
               HETRA_ERROR_INTERRUPTED, "rank 0");
  assert_int_equal(count, count_network_sockets());
}

TEST(a_rendezvous_opens_no_network_socket) { run_ranks((job){be_looked_at, 1, .ungrouped = true}); }

// ---- Other users

static void become(uid_t user) {
  if (seteuid(user) != 0) skip_because("this process cannot be another user: %s", strerror(errno));
  // A change of user clears both, and LeakSanitizer needs the first.
  prctl(PR_SET_DUMPABLE, 1);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
}

static void require_root(void) {
  if (geteuid() != 0) skip_because("only root can be two users");
  become(OTHER_USER);
  become(0);
}

static void follow_another_user(member *self) {
  if (self->rank == 1) {
    hetra_socket_name address = address_of(self);
    hetra_local_message hello = mock_message(1, 2, HETRA_LOCAL_HELLO);
    become(OTHER_USER);
    int connection = keep_calling(address);
    mock_send(connection, &hello, sizeof hello, 2);
    assert_turned_away(connection);
    assert_invalid(create_group(self), "made by user 0", "is user 65534");
    become(0);
  }
  form_and_work(self);
}

TEST(another_users_greeting_and_use_of_the_id_are_refused_and_the_group_forms) {
  require_root();
  run_pair(follow_another_user);
}

static void find_the_address_taken(member *self) {
  if (self->rank == 1) {
    hetra_socket_name address = address_of(self);
    become(OTHER_USER);
    assert_true(mock_listen(address) >= 0);
    become(0);
  }
  plain_barrier(self);
  assert_fails(create_group(self), HETRA_ERROR_BUSY, "held by another user, 65534");
  plain_barrier(self);
}

TEST(no_rank_talks_to_another_user_who_holds_its_address) {
  require_root();
  run_pair(find_the_address_taken);
}

static hetra_status gather_in_shared_memory(void *context, const void *mine, void *all,
                                            size_t bytes) {
  member *self = context;
  memcpy((char *)self->context + (size_t)self->rank * bytes, mine, bytes);
  plain_barrier(self);
  memcpy(all, self->context, 2 * bytes);
  return HETRA_OK;
}

static void gather_two_users(member *self) {
  if (self->rank == 1) become(OTHER_USER);
  assert_invalid(hetra_group_create_with_all_gather(gather_in_shared_memory, self, self->rank, 2,
                                                    NULL, &self->group),
                 "rank 0 is user 0 and rank 1 is user 65534");
  become(0);
}

TEST(an_all_gather_between_two_users_fails_on_both) {
  require_root();
  run_pair(gather_two_users);
}

// ---- Other versions

// Of another version's word, only the start is known.
static void say_in_another_version(int connection, int32_t rank, hetra_local_message_kind kind) {
  hetra_local_message word = {.stamp = HETRA_STAMP_OF(OTHER_VERSION), .kind = kind, .rank = rank};
  assert_true(mock_send(connection, &word, offsetof(hetra_local_message, size), 0));
}

static void be_greeted_by_another_version(member *self) {
  if (self->rank == 0) {
    assert_fails(hetra_group_create_with_id(&self->id, 0, 3, NULL, &self->group),
                 HETRA_ERROR_INCOMPATIBLE, "rank 2 has", BOTH_VERSIONS);
    return;
  }
  int same = keep_calling(address_of(self)), other = keep_calling(address_of(self));
  hetra_local_message hello = mock_message(1, 3, HETRA_LOCAL_HELLO);
  assert_true(mock_send(same, &hello, sizeof hello, 2));
  assert_int_equal(mock_receive(same, true).kind, HETRA_LOCAL_WELCOME);
  say_in_another_version(other, 2, HETRA_LOCAL_HELLO);
  const hetra_local_message verdicts[] = {mock_receive(same, true), mock_receive(other, true)};
  FOR_EACH (verdict, verdicts) {
    assert_true(verdict->kind == HETRA_LOCAL_FAILED && hetra_stamp_is_own(verdict->stamp));
    assert_contains(verdict->text, BOTH_VERSIONS);
  }
}

TEST(rank_0_names_both_versions_to_itself_and_to_every_client) {
  run_pair(be_greeted_by_another_version);
}

static void be_answered_by_another_version(member *self) {
  const hetra_local_message_kind answers[] = {HETRA_LOCAL_FAILED, HETRA_LOCAL_WELCOME};
  int listener = self->rank == 0 ? mock_listen(address_of(self)) : -1;
  FOR_EACH (kind, answers) {
    if (self->rank == 1) {
      assert_fails(create_group(self), HETRA_ERROR_INCOMPATIBLE, "rank 0 has", BOTH_VERSIONS);
      continue;
    }
    assert_int_equal(poll(&(struct pollfd){listener, POLLIN}, 1, -1), 1);
    int connection = mock_accept(listener);
    assert_int_equal(mock_receive(connection, true).kind, HETRA_LOCAL_HELLO);
    say_in_another_version(connection, 0, *kind);
    close(connection);
  }
}

TEST(a_client_names_both_versions_whatever_rank_0_answers) {
  run_pair(be_answered_by_another_version);
}

// ---- A transport over TCP

static void run_over_tcp(void (*body)(member *self), void *context) {
  run_ranks(
      (job){body, .ungrouped = true, .context = context, .hosts = "ab", .delivery = OVER_TCP});
}

static _Thread_local hetra_transport sound;

static void restamp(void *context, int32_t peer, int32_t tag, const void *data, size_t size,
                    hetra_transfer *transfer) {
  static _Thread_local hetra_frame frame;
  memcpy(&frame, data, size);
  frame.header.stamp = (hetra_stamp)HETRA_STAMP_OF(OTHER_VERSION);
  sound.send(context, peer, tag, &frame, size, transfer);
}

static void seem_another_version(member *self) {
  hetra_transport table = sound = mock_transport(self->network, self->rank);
  table.send = restamp;
  assert_fails(hetra_group_create_with_transport(&table, NULL, &self->group),
               HETRA_ERROR_INCOMPATIBLE, FORMATTED("rank %d", 1 - self->rank), BOTH_VERSIONS);
}

TEST(hosts_with_different_versions_each_name_both) { run_over_tcp(seem_another_version, NULL); }

typedef struct impostor {
  size_t bytes;
  bool hangs_up;
  hetra_status expected;
  const char *words;
} impostor;

static void face_an_impostor(member *self) {
  const impostor *plan = self->context;
  if (self->rank == 0) {
    if (plan->expected == HETRA_ERROR_TIMEOUT) self->job.options.timeout_seconds = 0.1;
    assert_fails(create_group(self), plan->expected, plan->words);
  } else {
    static const char noise[HETRA_FRAME_BYTES] = "SSH-2.0-OpenSSH_9.2\r\n";
    assert_int_equal(send(mock_network_socket(self->network, 1, 0), noise, plan->bytes, 0),
                     plan->bytes);
    if (plan->hangs_up) shutdown(mock_network_socket(self->network, 1, 0), SHUT_WR);
  }
  plain_barrier(self);
}

TEST(garbage_a_cut_frame_or_silence_in_place_of_a_remote_rank_forms_no_group) {
  impostor plans[] = {{HETRA_FRAME_BYTES, false, HETRA_ERROR_INCOMPATIBLE, "it is not Hetra"},
                      {100, true, HETRA_ERROR_PEER_DIED, "rank 1 died or cannot be reached"},
                      {100, false, HETRA_ERROR_TIMEOUT, "rank 1 did not join"},
                      {0, false, HETRA_ERROR_TIMEOUT, "rank 1 did not join"}};
  FOR_EACH (plan, plans) run_over_tcp(face_an_impostor, plan);
}

static void form_over_tcp_as_two_users(member *self) {
  if (self->rank == 1) become(OTHER_USER);
  hetra_transport table = mock_transport(self->network, self->rank);
  assert_ok(hetra_group_create_with_transport(&table, NULL, &self->group));
  assert_group_works(self->group);
  become(0);
}

TEST(two_users_that_a_transport_connects_count_as_two_hosts) {
  require_root();
  run_ranks((job){form_over_tcp_as_two_users, .processes = true, .ungrouped = true, .hosts = "aa",
                  .delivery = OVER_TCP});
}
