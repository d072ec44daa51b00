// That the sweeps miss no call of the C library and no public function.
#include <glob.h>
#include <regex.h>

#include "faults/sweep.h"

typedef struct exemption {
  const char *names;  // a regular expression
  const char *reason;
} exemption;

static bool matches(const char *names, const char *name) {
  regex_t pattern;
  assert_int_equal(regcomp(&pattern, FORMATTED("^(%s)$", names), REG_EXTENDED | REG_NOSUB), 0);
  bool found = regexec(&pattern, name, 0, NULL, 0) == 0;
  regfree(&pattern);
  return found;
}

static bool is_exempt(const exemption *list, size_t count, const char *name) {
  while (count && !matches(list[count - 1].names, name)) count--;
  return count;
}

// ---- Every call that can fail does

static const exemption unwrapped[] = {
    {"mem(cpy|pcpy|move|set|cmp|r?chr)|bcmp|v?snprintf|qsort|sig(del|fill)set|__sched_cpucount",
     "they only compute"},
    {"str(n?len|n?cmp|r?chr|c?spn|str|sep|tod_l|error_r)|(__isoc23_)?strtoull",
     "they only compute"},
    {"get(auxval|env|euid|pid|ppid|tid)|secure_getenv|sysconf|clock_gettime|dlerror",
     "they cannot fail with the arguments that they get"},
    {"pthread_(once|self|sigmask|key_delete)|sched_yield|freelocale",
     "they cannot fail with the arguments that they get"},
    {"f?close", "nothing is written through them, and Linux closes the descriptor regardless"},
    {"fprintf|pthread_[gs]etname_np", "only a warning or a thread's name would be lost"},
    {"dlsym", "it fails only if the symbol is missing, which test_modules.py tries"},
    {"dladdr", "it serves only a shared library that has no /proc"},
    {"pthread_atfork|__register_atfork",
     "it is called as the library is loaded, with nobody to tell"},
    {"stderr|program_invocation_short_name|__progname|__errno_location", "they are variables"},
    {"_ITM_.*|__(gmon_start__|cxa_finalize|assert_fail|stack_chk_.*|tls_get_addr|asan_.*)",
     "the compiler's own"},
    {"__.*_chk|__open_2", "_FORTIFY_SOURCE's; the sweeps are whole only in a build without it"},
};

TEST(every_function_that_the_library_imports_is_wrapped_or_cannot_fail) {
  FILE *imports = popen(NM " --dynamic --undefined-only --portability '" LIBRARY "'", "r");
  assert_non_null(imports);
  int wrapped = 0;
  for (char name[256]; fgets(name, sizeof name, imports);) {
    name[strcspn(name, "@ ")] = '\0';
    bool is_wrapped = strstr(" " WRAPPED " ", FORMATTED(" %s ", name));
    wrapped += is_wrapped;
    assert_that(is_wrapped || is_exempt(unwrapped, COUNT_OF(unwrapped), name),
                "the library imports %s: wrap it in tests/faults/calls.c, or say here why not",
                name);
  }
  assert_int_equal(pclose(imports), 0);
  printf("%d imports are wrapped\n", wrapped);
  assert_true(wrapped > 0);
}

// ---- Every public function is in a scenario

static const exemption unplayed[] = {
    {"view_(count|transpose|permute|(from|to)_dlpack)|dtype_parse|quant_buffers|cpu_isa|version_"
     "check",
     "they only compute"},
    {"(graph|workspace|pattern)_get_info|workspace_owned_rows|group_id_from_name",
     "they only compute"},
    {"stream_(priority|priority_range|is_capturing)|generator_(seed|initial_seed)",
     "they read or write a field"},
    {"memory_(statistic|each_statistic|get_.*|set_.*|reset_.*)", "they read or write fields"},
    {"device_(native|adopt_context)", "they only call the back end, and the CPU's has neither"},
    {"device_utilization", "it sleeps for a period, and calls nothing that can fail"},
    {"fail", "every failure goes through it"},
};

static int check_header(const char *path) {
  static char text[1 << 16];
  FILE *header = fopen(path, "r");
  assert_non_null(header);
  text[fread(text, 1, sizeof text - 1, header)] = '\0';
  assert_true(feof(header));
  fclose(header);
  int reached = 0;
  for (const char *at = text; (at = strstr(at + 1, "\nHETRA_CALL "));) {
    char name[128];
    assert_int_equal(sscanf(at, " HETRA_CALL hetra_status %127[a-z0-9_]", name), 1);
    reached += is_reached(name);
    assert_that(
        is_reached(name) || is_exempt(unplayed, COUNT_OF(unplayed), name + strlen("hetra_")),
        "no scenario tries %s: add it to one in tests/faults/scenarios, or say here why not", name);
  }
  return reached;
}

TEST(every_public_function_with_a_status_is_in_a_scenario_or_calls_nothing) {
  rehearse_all();
  glob_t headers;
  assert_int_equal(glob(HEADERS "/*.h", 0, NULL, &headers), 0);
  int reached = 0;
  for (size_t i = 0; i < headers.gl_pathc; i++) reached += check_header(headers.gl_pathv[i]);
  globfree(&headers);
  printf("%d functions are in a scenario\n", reached);
  assert_true(reached > 0);
}
