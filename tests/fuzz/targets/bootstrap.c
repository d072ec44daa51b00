// The root and a client of the local bootstrap, over real sockets at an address of their own. The
// text is the other side's moves, with ";" between them.
#include <unistd.h>

#include "base/os/process.h"
#include "fuzz/stage.h"
#include "fuzz/target.h"
#include "support/mock_peer.h"

#define SIZE 3
#define MOST_MOVES 24

typedef struct move {
  hetra_local_message word;
  char beyond[8];
  uint16_t bytes;
  uint8_t descriptors, on;
} move;

static const field fields[] = {FIELD(move, "version", word.stamp.version),
                               FIELD(move, "check", word.stamp.check),
                               FIELD(move, "kind", word.kind),
                               FIELD(move, "rank", word.rank),
                               FIELD(move, "size", word.size),
                               FIELD(move, "status", word.status),
                               FIELD(move, "host_id", word.host_id),
                               FIELD(move, "set", word.set),
                               FIELD(move, "order", word.order),
                               FIELD(move, "member", word.member),
                               FIELD(move, "quota", word.cpus.quota),
                               FIELD(move, "bytes", bytes),
                               FIELD(move, "descriptors", descriptors),
                               FIELD(move, "on", on),
                               {0}};

typedef struct scenario {
  char *script;
  int moves, pauses;
  hetra_socket_name address;
  int listener, connections[4], clients[SIZE];
  bool greeted;  // by something that a library could have sent
  int attachments;
} scenario;

// The first word of a move gives the defaults of the rest.
static move compose(const char *text, int32_t rank) {
  static const char *const verbs[] = {"noise", "hello", "welcome", "peer_table",
                                      "ready", "go",    "failed"};
  static hetra_local_message blank;
  if (!blank.size) blank = mock_message(0, SIZE, 0);
  move made = {blank, .bytes = sizeof blank};
  made.word.rank = rank;
  FOR_EACH (verb, verbs) {
    if (strncmp(text, *verb, strlen(*verb)) == 0) made.word.kind = (uint32_t)(verb - verbs);
  }
  memset(made.word.text, '?', sizeof made.word.text);  // with no end
  if (made.word.kind == HETRA_LOCAL_FAILED) made.word.status = HETRA_ERROR_ABORTED;
  if (made.word.kind == HETRA_LOCAL_HELLO) made.descriptors = 2;
  if (made.word.kind == HETRA_LOCAL_PEER_TABLE) made.descriptors = 2 * SIZE;
  set_fields(&made, fields, text);
  if (!strstr(text, "check="))
    made.word.stamp = (hetra_stamp)HETRA_STAMP_OF(made.word.stamp.version);
  made.bytes = (uint16_t)hetra_min(made.bytes, offsetof(move, bytes));
  made.descriptors = (uint8_t)hetra_min(made.descriptors, MOST_PASSED_DESCRIPTORS);
  return made;
}

static bool is_greeting(const move *made) {
  const hetra_local_message *word = &made->word;
  if (word->kind != HETRA_LOCAL_HELLO || !hetra_stamp_is_genuine(word->stamp)) return false;
  if (word->stamp.version != HETRA_OWN_VERSION)
    return made->bytes >= offsetof(hetra_local_message, size);
  return made->bytes == sizeof *word && (word->status || made->descriptors >= 2);
}

static void hang_up(int *connection) {
  if (*connection >= 0) close(*connection);
  *connection = -1;
}

// Ranks 1 and 2, who come when the script is over and do everything right.
static bool move_clients(scenario *s) {
  for (int32_t rank = 1; rank < SIZE; rank++) {
    int *client = &s->clients[rank];
    bool calls = *client < 0 && (*client = mock_connect(s->address)) >= 0;
    if (!calls && (*client < 0 || mock_receive(*client, false).kind != HETRA_LOCAL_PEER_TABLE))
      continue;
    move made = compose(calls ? "hello" : "ready", rank);
    mock_send(*client, &made, made.bytes, made.descriptors);
    return true;
  }
  return false;
}

static bool make_move(void *context) {
  scenario *s = context;
  if (s->pauses > 0 && s->pauses--) return false;
  bool plays_root = s->listener >= 0;
  if (!s->script || s->moves++ >= MOST_MOVES) return !plays_root && move_clients(s);
  const char *text = strsep(&s->script, ";");
  text += strspn(text, " ");
  if (strncmp(text, "wait", 4) == 0) return s->pauses = 2, false;  // three slices in all
  move made = compose(text, !plays_root);
  int *connection = &s->connections[made.on % COUNT_OF(s->connections)];
  if (*connection < 0)
    *connection = plays_root ? mock_accept(s->listener) : mock_connect(s->address);
  if (strncmp(text, "close", 5) == 0) hang_up(connection);
  if (*connection < 0 || strncmp(text, "silence", 7) == 0) return true;
  s->greeted |= mock_send(*connection, &made, made.bytes, made.descriptors) && is_greeting(&made);
  return true;
}

static hetra_status attach(void *context, const hetra_peer_table *peer_table, hetra_rank_fds *all) {
  scenario *s = context;
  for (int32_t rank = s->listener < 0; rank < SIZE; rank++) {
    assert_true(all[rank].memory >= 0 && all[rank].liveness_pipe >= 0);
  }
  assert_true(s->listener >= 0 || peer_table->cpus >= 1);
  s->attachments++;
  return HETRA_OK;
}

static hetra_status watch(void *unused) { return (void)unused, HETRA_OK; }
static void close_own_fds(void *unused) { (void)unused; }

static hetra_status play(char *script, int32_t rank) {
  scenario s = {script, .listener = -1, .connections = {-1, -1, -1, -1}, .clients = {-1, -1, -1}};
  hetra_local_bootstrap local = {
      .info = {.rank = rank, .size = SIZE, .host_id = compose("hello", rank).word.host_id},
      .names = (int32_t[]){0, 1, 2},
      .timeout = 3 * HETRA_WAIT_SLICE,
      .fds = {STDERR_FILENO, STDERR_FILENO},
      .close_own_fds = close_own_fds,
      .attach = attach,
      .watch = watch,
      .context = &s};
  bool waits = strstr(script, "wait");
  assert_ok(hetra_entropy(&local.info.address, sizeof local.info.address));
  s.address = hetra_address_socket_name(local.info.address);
  if (rank) assert_true((s.listener = mock_listen(s.address)) >= 0);
  stage_begin(make_move, &s);
  hetra_status status = hetra_local_bootstrap_run(&local);
  stage_end();
  if (rank == 0 && !s.greeted && !waits) assert_ok(status);
  assert_that(status != HETRA_OK || s.attachments == 1, "it formed a group with no peer table");
  hang_up(&s.listener);
  FOR_EACH (connection, s.connections) hang_up(connection);
  FOR_EACH (client, s.clients) hang_up(client);
  return status;
}

static hetra_status run_root(char *text) { return play(text, 0); }
static hetra_status run_client(char *text) { return play(text, 1); }

const fuzz_target bootstrap_root_target = {"bootstrap_root", run_root, fields};
const fuzz_target bootstrap_client_target = {"bootstrap_client", run_client, fields};
