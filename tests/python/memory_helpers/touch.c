// Writes one byte of a 100-byte tensor, at the given index, before or after releasing it.
#include <hetra/hetra.h>
#include <stdlib.h>
#include <string.h>

int main(int count, char **arguments) {
  hetra_tensor *tensor = NULL;
  // The second tensor gets the first one's block from the cache.
  for (int i = 0; i < 2; i++) {
    hetra_tensor_release(tensor);
    if (count != 3 || hetra_tensor_create(hetra_cpu(0), HETRA_U8, 1, (int64_t[]){100}, &tensor))
      return 2;
  }
  volatile char *bytes = hetra_view_address(hetra_tensor_view(tensor));
  bool after = strcmp(arguments[2], "after") == 0;
  if (after) hetra_tensor_release(tensor);
  bytes[strtol(arguments[1], NULL, 10)] = 1;
  if (!after) hetra_tensor_release(tensor);
  return 0;
}
