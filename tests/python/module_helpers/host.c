// A program that does what its arguments say, in order, and prints a line for each.
#include <hetra/hetra.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

enum { THREADS = 8 };

static void report(hetra_status status, const hetra_device_type *type) {
  if (status == HETRA_OK) {
    printf("type %d\n", *type);
  } else {
    printf("%s: %s\n", hetra_status_name(status), hetra_error_message());
  }
}

static hetra_status use_the_cpu(void) {
  hetra_device device;
  hetra_tensor *tensor;
  HETRA_TRY(hetra_device_parse("cpu:0", &device));
  HETRA_TRY(hetra_tensor_create(device, HETRA_F32, 1, &(int64_t){8}, &tensor));
  hetra_status status = hetra_random_uniform(NULL, 0, 1, hetra_tensor_view(tensor), NULL);
  hetra_tensor_release(tensor);
  return status;
}

static void list(void) {
  hetra_module_info info = {.struct_size = sizeof info};
  int32_t index = 0;
  for (; hetra_module_get_info(index, &info) == HETRA_OK; index++) {
    printf("%s|%d|%s|%s\n", info.path, info.type, hetra_status_name(info.status), info.reason);
  }
  if (index != hetra_module_count()) puts("the count is wrong");
}

static pthread_barrier_t start;

static void *find(void *name) {
  hetra_device_type type;
  pthread_barrier_wait(&start);
  report(hetra_backend_find(name, &type), &type);
  return NULL;
}

static void find_with(unsigned count, char *name) {
  pthread_t threads[THREADS];
  pthread_barrier_init(&start, NULL, count);
  for (unsigned i = 0; i < count; i++) pthread_create(&threads[i], NULL, find, name);
  for (unsigned i = 0; i < count; i++) pthread_join(threads[i], NULL);
}

int main(int argc, char **argv) {
  for (int i = 1; i < argc; i++) {
    const char *verb = argv[i];
    hetra_device_type type = HETRA_DEVICE_CPU;
    if (!strcmp(verb, "cpu")) report(use_the_cpu(), &type);
    if (!strcmp(verb, "list")) list();
    if (!strcmp(verb, "count")) printf("%d\n", hetra_backend_count());
    if (!strcmp(verb, "secure")) printf("%lu\n", getauxval(AT_SECURE));
    if (!strcmp(verb, "find")) find_with(1, argv[++i]);
    if (!strcmp(verb, "race")) find_with(THREADS, argv[++i]);
    if (!strcmp(verb, "load")) report(hetra_module_load(argv[++i], &type), &type);
    if (!strcmp(verb, "cd") && chdir(argv[++i]) != 0) return EXIT_FAILURE;
    if (!strcmp(verb, "repair") && (i += 2, rename(argv[i - 1], argv[i]) != 0)) return EXIT_FAILURE;
  }
  return EXIT_SUCCESS;
}
