// All-reduce + residual + RMSNorm on plain arrays: hetra run -n 2 -- build/fused-all-reduce
#include <hetra/hetra.h>
#include <stdio.h>

int main(void) {
  float x[4] = {1, 2, 3, 4}, residual[4] = {1, 0, -1, 0}, gamma[4] = {1, 1, 1, 1}, y[4];
  hetra_view xv = hetra_view_1d(x, HETRA_F32, 4), rv = hetra_view_1d(residual, HETRA_F32, 4);
  hetra_view gv = hetra_view_1d(gamma, HETRA_F32, 4), yv = hetra_view_1d(y, HETRA_F32, 4);
  hetra_norm norm = {sizeof norm,         .residual_in = &rv, .gamma = &gv,
                     .residual_out = &rv, .norm_out = &yv,    .eps = 1e-6F};
  hetra_fusion step = {sizeof step, .input = &xv, .norm = &norm};
  hetra_group *group = NULL;
  hetra_workspace *workspace = NULL;
  bool failed = hetra_group_create(NULL, &group) ||
                hetra_workspace_create(group, NULL, &workspace) ||
                hetra_all_reduce_fused(workspace, &step, NULL);
  if (failed) fprintf(stderr, "%s\n", hetra_error_message());
  if (!failed) printf("y = %.4f %.4f %.4f %.4f\n", y[0], y[1], y[2], y[3]);
  hetra_workspace_release(workspace);
  hetra_group_release(group);
  return failed;
}
