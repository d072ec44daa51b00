// Each limit of docs/api.md, at its value and one past it. The numbers are written out, so that
// a change to one fails here.
#include "comm/net/frame.h"
#include "support/mock_backend.h"
#include "support/ranks.h"
#include "support/remote_backend.h"

// ---- Groups

// A transport whose other ranks, 64 to a host, repeat what rank 0 says to them.
static struct echo {
  hetra_transfer *send, *receive;
  const hetra_frame *said;
  hetra_frame *heard;
} echoes[HETRA_MAX_GROUP_SIZE];

static void repeat(int32_t peer) {
  struct echo pair = echoes[peer];
  if (!pair.send || !pair.receive) return;
  echoes[peer] = (struct echo){0};
  *pair.heard = *pair.said;
  pair.heard->header.rank = peer;
  if (pair.said->header.kind == HETRA_FRAME_HELLO)
    pair.heard->header.hello.host_id = (uint64_t)peer / 64;
  hetra_frame_seal(pair.heard);
  hetra_transfer_finish(pair.send, HETRA_OK);
  hetra_transfer_finish(pair.receive, HETRA_OK);
}

static void start_send(void *context, int32_t peer, int32_t tag, const void *data, size_t size,
                       hetra_transfer *transfer) {
  (void)context, (void)tag, (void)size;
  echoes[peer].send = transfer;
  echoes[peer].said = data;
  repeat(peer);
}

static void start_receive(void *context, int32_t peer, int32_t tag, void *data, size_t size,
                          hetra_transfer *transfer) {
  (void)context, (void)tag, (void)size;
  echoes[peer].receive = transfer;
  echoes[peer].heard = data;
  repeat(peer);
}

static hetra_status form_with_echoes(int32_t size, hetra_group **group) {
  hetra_transport table = {sizeof table, NULL, 0, size, start_send, start_receive};
  return hetra_group_create_with_transport(&table, NULL, group);
}

TEST(a_group_has_up_to_512_ranks) {
  hetra_group *group = NULL;
  assert_invalid(form_with_echoes(513, &group), "size is 513", "from 1 to 512");
  assert_ok(form_with_echoes(512, &group));
  assert_int_equal(hetra_group_size(group), 512);
  assert_ok(hetra_group_status(group));
  hetra_group_release(group);
}

static hetra_status sum_ones_on(hetra_device device, hetra_group *group, int32_t *sum) {
  hetra_stream *stream = NULL;
  hetra_tensor *tensor = NULL;
  hetra_view host = hetra_view_1d(sum, HETRA_I32, 1);
  *sum = 1;
  assert_ok(hetra_stream_create(device, 0, &stream));
  assert_ok(hetra_tensor_create(device, HETRA_I32, 1, host.shape, &tensor));
  const hetra_view *view = hetra_tensor_view(tensor);
  assert_ok(hetra_copy(&host, view, stream));
  hetra_status status = hetra_all_reduce(group, view, view, HETRA_SUM, stream);
  assert_ok(hetra_copy(view, &host, stream));
  assert_ok(hetra_stream_synchronize(stream));
  hetra_tensor_release(tensor);
  hetra_stream_release(stream);
  return status;
}

static void sum_on_the_device(member *self) {
  int32_t sum;
  assert_ok(sum_ones_on(*(hetra_device *)self->context, self->group, &sum));
  assert_int_equal(sum, 64);
}

TEST(a_host_and_a_collective_on_devices_have_up_to_64_ranks) {
  hetra_device device = mock_register(remote_table(), 0);
  run_ranks((job){sum_on_the_device, 64, .context = &device});

  hetra_group_id id;
  hetra_group *group = NULL;
  int32_t sum;
  assert_ok(hetra_group_id_create(&id));
  assert_invalid(hetra_group_create_with_id(&id, 0, 65, NULL, &group), "at most 64 ranks");
  assert_ok(form_with_echoes(65, &group));
  assert_fails(sum_ones_on(device, group, &sum), HETRA_ERROR_UNSUPPORTED, "65 ranks", "up to 64");
  hetra_group_release(group);
}

TEST(a_team_has_up_to_512_threads) {
  hetra_stream *stream = NULL;
  hetra_group *group = NULL;
  assert_ok(hetra_team_stream(hetra_cpu(0), 511, 512, &stream));
  assert_invalid(hetra_team_stream(hetra_cpu(0), 0, 513, &stream), "from 1 to 512");
  assert_ok(hetra_group_create(NULL, &group));
  assert_invalid(hetra_group_start_team(group, 513), "from 1 to 512");
  assert_ok(hetra_group_start_team(group, 512));
  hetra_group_release(group);
}

static void fill_the_shared_heap(member *self) {
  hetra_tensor *all = NULL, *more = NULL;
  int64_t bytes = INT64_C(8) << 30;
  assert_fails(hetra_workspace_allocate(self->workspace, HETRA_U8, 1, &(int64_t){bytes + 1}, &more),
               HETRA_ERROR_OUT_OF_MEMORY, "share 8589934592");
  assert_ok(hetra_workspace_allocate(self->workspace, HETRA_U8, 1, &bytes, &all));
  hetra_tensor_release(all);
}

TEST(a_ranks_workspace_buffers_have_up_to_8_gib) { run_threads(1, fill_the_shared_heap); }

// ---- Views

TEST(a_view_has_up_to_8_dimensions_and_spans_less_than_2_to_the_61_bytes) {
  char byte;
  int64_t ones[9] = {1, 1, 1, 1, 1, 1, 1, 1, 1}, count, longest = (INT64_C(1) << 61) - 1;
  hetra_view view = hetra_view_dense(&byte, HETRA_U8, 8, ones);
  assert_ok(hetra_view_count(&view, &count));
  view = hetra_view_dense(&byte, HETRA_U8, 9, ones);
  assert_invalid(hetra_view_count(&view, &count), "rank 9", "from 0 to 8");
  view = hetra_view_1d(&byte, HETRA_U8, longest);
  assert_ok(hetra_view_count(&view, &count));
  assert_int_equal(count, longest);
  view.shape[0]++;
  assert_fails(hetra_view_count(&view, &count), HETRA_ERROR_OVERFLOW, "span");
}

TEST(random_integers_span_up_to_2_to_the_32_values) {
  int64_t value, span = INT64_C(1) << 32;
  hetra_view view = hetra_view_1d(&value, HETRA_I64, 1);
  assert_ok(hetra_random_integers(NULL, 0, span, &view, NULL));
  assert_invalid(hetra_random_integers(NULL, 0, span + 1, &view, NULL), "4294967297");
}

// ---- The runtime

TEST(there_are_up_to_8_back_ends_with_names_of_up_to_31_bytes) {
  static char names[8][33];
  memset(names, 'a', 32);
  hetra_backend table = mock_table(names[0]);
  assert_invalid(hetra_backend_register(&table, NULL), "1 to 31");
  for (int32_t count = hetra_backend_count(); count < 8; count++) {
    table = mock_table(format_into(names[count], sizeof *names, "%031d", count));
    assert_ok(hetra_backend_register(&table, NULL));
  }
  table = mock_table("ninth");
  assert_fails(hetra_backend_register(&table, NULL), HETRA_ERROR_BUSY, "at most 8");
}

TEST(a_back_end_has_up_to_64_devices) {
  hetra_device device;
  mock.device_count = 65;
  mock_register(mock_table("mock"), 0);
  assert_ok(hetra_device_parse("mock:63", &device));
  assert_fails(hetra_device_parse("mock:64", &device), HETRA_ERROR_NOT_FOUND, "has 64");
}

static hetra_status do_nothing(void *unused) { return (void)unused, HETRA_OK; }

TEST(a_tasks_argument_has_up_to_4096_bytes) {
  static char argument[4097];
  assert_ok(hetra_stream_submit(NULL, (hetra_task){do_nothing}, argument, 4096));
  assert_invalid(hetra_stream_submit(NULL, (hetra_task){do_nothing}, argument, 4097),
                 "limit of 4096");
}

TEST(a_message_is_cut_to_1535_bytes) {
  for (int length = 1535; length <= 1536; length++) {
    assert_fails(hetra_fail(HETRA_ERROR_ABORTED, "%*d", length, 7), HETRA_ERROR_ABORTED, " ");
    assert_int_equal(strlen(hetra_error_message()), 1535);
    assert_int_equal(hetra_error_message()[1534], length == 1535 ? '7' : ' ');
  }
}

static hetra_status make_nothing(const hetra_view *const *inputs, const void *options,
                                 hetra_tensor **outputs) {
  return (void)inputs, (void)options, (void)outputs, HETRA_OK;
}

static hetra_status keep(int32_t input_count, int32_t output_count, int32_t generator_count) {
  const hetra_view *inputs[17] = {0};
  hetra_tensor *outputs[17];
  hetra_generator *generators[17];
  FOR_EACH (each, generators) assert_ok(hetra_default_generator(hetra_cpu(0), each));
  hetra_invocation call = {sizeof call, make_nothing, inputs, input_count, output_count};
  hetra_checkpoint *checkpoint = NULL;
  HETRA_TRY(hetra_checkpoint_create(&call, generator_count, generators, outputs, &checkpoint));
  hetra_checkpoint_release(checkpoint);
  return HETRA_OK;
}

TEST(a_list_of_arguments_has_up_to_16) {
  assert_ok(keep(16, 16, 16));
  assert_invalid(keep(17, 16, 16), "17 inputs", "16");
  assert_invalid(keep(16, 17, 16), "17 outputs", "16");
  assert_invalid(keep(16, 16, 17), "17", "16");
}

// ---- Graphs

static hetra_status run_node(void *context, const hetra_view *inputs, const hetra_view *outputs,
                             hetra_stream *stream) {
  return (void)context, (void)inputs, (void)outputs, (void)stream, HETRA_OK;
}

static hetra_status add_value(hetra_graph_builder *builder) {
  return hetra_graph_add_value(builder, "v", HETRA_VALUE_INPUT, HETRA_U8, 0, NULL,
                               &(hetra_value){0});
}

static hetra_status add_named_node(hetra_graph_builder *builder, const char *name) {
  hetra_node node = {sizeof node, name, HETRA_NODE_FUNCTION, .function = run_node};
  return hetra_graph_add_node(builder, &node, NULL);
}

static hetra_status add_node(hetra_graph_builder *builder) { return add_named_node(builder, "n"); }

static hetra_status add_edge(hetra_graph_builder *builder) {
  return hetra_graph_add_dependency(builder, 0, 1);
}

static hetra_graph_builder *new_builder(void) {
  hetra_graph_builder *builder = NULL;
  assert_ok(hetra_graph_builder_create(hetra_cpu(0), NULL, &builder));
  return builder;
}

TEST(a_graph_has_names_of_up_to_63_bytes_and_up_to_1024_runs_in_flight) {
  hetra_graph_builder *builder = new_builder();
  hetra_graph *graph = NULL;
  assert_ok(add_named_node(builder, FORMATTED("%63d", 0)));
  assert_invalid(add_named_node(builder, FORMATTED("%64d", 0)), "1 to 63 bytes");
  hetra_graph_options options = {sizeof options, .max_in_flight = 1025};
  assert_invalid(hetra_graph_compile(builder, &options, &graph), "from 1 to 1024");
  options.max_in_flight--;
  assert_ok(hetra_graph_compile(builder, &options, &graph));
  hetra_graph_release(graph);
  hetra_graph_builder_destroy(builder);
}

TEST(a_graph_has_up_to_2_to_the_20_each_of_edges_values_and_nodes) {
  hetra_status (*const adders[])(hetra_graph_builder *) = {add_edge, add_value, add_node};
  for (size_t i = 0; i < (SLOWED ? 1 : COUNT_OF(adders)); i++) {
    hetra_graph_builder *builder = new_builder();
    for (int node = 0; adders[i] == add_edge && node < 2; node++) assert_ok(add_node(builder));
    for (int count = 0; count < 1 << 20; count++) assert_ok(adders[i](builder));
    assert_fails(adders[i](builder), HETRA_ERROR_OVERFLOW, "at most 1048576");
    hetra_graph_builder_destroy(builder);
  }
}
