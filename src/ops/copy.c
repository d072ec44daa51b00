#include "ops/copy.h"

#include "ops/launch.h"
#include "ops/mirror.h"
#include "ops/scalar.h"
#include "ops/staging.h"

hetra_status hetra_check_copy(const hetra_view *input, const hetra_view *output) {
  if (!hetra_view_same_shape(input, output)) {
    return HETRA_INVALID("output is %s but input is %s; a copy needs equal shapes",
                         hetra_view_describe(output).text, hetra_view_describe(input).text);
  }
  if (input->dtype == output->dtype ||
      (hetra_dtype_is_castable(input->dtype) && hetra_dtype_is_castable(output->dtype))) {
    return HETRA_OK;
  }
  return HETRA_FAIL(HETRA_ERROR_UNSUPPORTED,
                    "there is no cast from %s to %s; casts are among f32, f16, bf16, e4m3 and e5m2",
                    hetra_dtype_name(input->dtype), hetra_dtype_name(output->dtype));
}

// Devices that the host can address share its memory, so their views can overlap.
static hetra_status check_apart(const hetra_view *input, const hetra_view *output) {
  hetra_view views[] = {*input, *output};
  for (size_t i = 0; i < HETRA_COUNT_OF(views); i++) {
    if (!hetra_device_is_host_accessible(views[i].device)) return HETRA_OK;
    views[i].device = hetra_cpu(0);
    views[i].storage = NULL;
  }
  hetra_operands operands;
  operands.count = 0;
  HETRA_TRY(hetra_operands_add(&operands, "input", &views[0], HETRA_READ));
  return hetra_operands_add(&operands, "output", &views[1], HETRA_WRITE);
}

// For views on two devices. The operand on the stream's device comes first.
static hetra_status check_across(const hetra_view *output, const hetra_stream *stream,
                                 hetra_operands *operands) {
  hetra_operands written;
  written.count = 0;
  HETRA_TRY(hetra_operands_add(&written, "output", output, HETRA_WRITE));
  hetra_device from = operands->list[0].view->device, to = output->device;
  if (from.type != to.type && from.type != HETRA_DEVICE_CPU && to.type != HETRA_DEVICE_CPU) {
    return HETRA_FAIL(HETRA_ERROR_UNSUPPORTED,
                      "input is on %s and output on %s; copy between back ends by way of the CPU",
                      hetra_device_label(from).text, hetra_device_label(to).text);
  }
  HETRA_TRY(check_apart(operands->list[0].view, output));
  bool input_leads = from.type == to.type ? stream && hetra_device_equal(stream->device, from)
                                          : to.type == HETRA_DEVICE_CPU;
  operands->list[1] = operands->list[0];
  operands->list[input_leads] = written.list[0];
  operands->count = 2;
  return HETRA_OK;
}

// What no one kernel can do. Where nothing need be converted or rearranged, the back end's plain
// copies go straight from one view to the other.
static hetra_status copy_without_kernel(const hetra_kernel *kernel, const hetra_operands *operands,
                                        hetra_stream *stream) {
  bool within = hetra_device_equal(operands->list[0].view->device, operands->list[1].view->device);
  const hetra_operand *near = &operands->list[within];
  const hetra_view *far = operands->list[!within].view;
  if (hetra_device_is_host_accessible(stream->device) ||
      !(within || far->device.type == HETRA_DEVICE_CPU)) {
    return hetra_stage(kernel, operands, stream);
  }
  hetra_mirror mirror;
  hetra_mirror_plan(near, false, &mirror);
  if (!hetra_mirror_matches(&mirror, far)) return hetra_stage(kernel, operands, stream);
  if (within && far->data == near->view->data && far->offset == near->view->offset) return HETRA_OK;
  hetra_copy_kind kind = within                        ? HETRA_COPY_WITHIN_DEVICE
                         : near->access == HETRA_WRITE ? HETRA_COPY_HOST_TO_DEVICE
                                                       : HETRA_COPY_DEVICE_TO_HOST;
  return hetra_mirror_transfer(&mirror, kind, far->data, far->offset - mirror.view.offset, stream);
}

hetra_status hetra_copy(const hetra_view *input, const hetra_view *output, hetra_stream *stream) {
  hetra_operands operands;
  operands.count = 0;
  HETRA_TRY(hetra_operands_add(&operands, "input", input, HETRA_READ));
  if (!output) return HETRA_INVALID("output is missing");
  bool across = !hetra_device_equal(input->device, output->device);
  HETRA_TRY(across ? check_across(output, stream, &operands)
                   : hetra_operands_add(&operands, "output", output, HETRA_WRITE));
  HETRA_TRY(hetra_check_copy(input, output));
  HETRA_TRY(hetra_operands_use(&operands, &stream));
  if (operands.list[0].extent.count == 0) return HETRA_OK;
  const hetra_kernel kernel = {HETRA_KERNEL_COPY, .copy = {.input = input, .output = output}};
  if (across || !hetra_has_kernel(stream, kernel.kind)) {
    return copy_without_kernel(&kernel, &operands, stream);
  }
  return hetra_queue_kernel(stream, &kernel);
}
