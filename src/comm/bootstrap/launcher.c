// Reads what launchers tell their ranks. A process may have the variables of several: from nested
// launchers, a container's image, or the shell of a batch system.
#include "base/os/ancestry.h"
#include "base/os/config.h"
#include "base/os/error.h"
#include "base/os/process.h"
#include "base/os/socket.h"
#include "comm/bootstrap/identity.h"
#include "hetra/group.h"

typedef struct launcher {
  const char *name;
  const char *rank, *size;
  const char *local_size;  // ranks on this host, or
  const char *host_count;  // hosts in the job
  // With HETRA_JOB, whichever are set tell one job from another. The first is new in each launch.
  const char *job[6];
} launcher;

enum { HETRA, TORCHRUN, OPEN_MPI, MPICH, SLURM, LAUNCHER_COUNT };

// Open MPI's namespace is made from a process id, which repeats among containers that share a
// network. The port of its server does not.
static const launcher launchers[] = {
    [HETRA] = {"hetra", "HETRA_RANK", "HETRA_WORLD_SIZE", .job = {"HETRA_JOB"}},
    [TORCHRUN] = {"torchrun", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE",
                  .job = {"TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR",
                          "MASTER_PORT"}},
    [OPEN_MPI] = {"openmpi", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                  "OMPI_COMM_WORLD_LOCAL_SIZE",
                  .job = {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PMIX_SERVER_URI2",
                          "PMIX_SERVER_URI4", "OMPI_MCA_orte_hnp_uri"}},
    [MPICH] = {"mpich", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_NUM_NODES",
               .job = {"PMI_JOBID", "PMI_PORT"}},
    [SLURM] = {"slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS",
               .host_count = "SLURM_STEP_NUM_NODES", .job = {"SLURM_STEP_ID", "SLURM_JOB_ID"}},
};

// The rank variables of launchers that give their ranks no size, or none that is read here.
static const char *const other_ranks[] = {"PMIX_RANK",   "PMI_ID",      "MV2_COMM_WORLD_RANK",
                                          "PALS_RANKID", "ALPS_APP_PE", "FLUX_TASK_RANK"};

// ---- Which launcher

typedef uint32_t launcher_set;  // a bit for each

static bool contains(launcher_set set, int kind) { return set >> kind & 1; }
static int first_of(launcher_set set) { return __builtin_ctz(set); }

static launcher_set present_launchers(void) {
  launcher_set set = 0;
  for (int kind = 0; kind < LAUNCHER_COUNT; kind++) {
    if (hetra_config_text(launchers[kind].size)) set |= 1u << kind;
  }
  return set;
}

static bool is_inherited(int32_t ancestor, const char *name) {
  return !hetra_config_text(name) || hetra_process_shares_variable(ancestor, name);
}

// Finds the launchers that set their variables last, by walking up the process's ancestors until
// one lacks some launcher's. It reads nothing that differs between a job's ranks, so they all
// agree.
static launcher_set innermost_launchers(void) {
  launcher_set present = present_launchers(), newer = 0;
  bool are_several = present & (present - 1);
  int32_t ancestor = are_several ? hetra_parent_process_id() : 0;
  for (; ancestor > 0 && !newer; ancestor = hetra_parent_of(ancestor)) {
    for (int kind = 0; kind < LAUNCHER_COUNT; kind++) {
      if (contains(present, kind) && !(is_inherited(ancestor, launchers[kind].size) &&
                                       is_inherited(ancestor, launchers[kind].job[0]))) {
        newer |= 1u << kind;
      }
    }
  }
  return newer ? newer : present;
}

const char *hetra_launcher_name(void) {
  launcher_set innermost = innermost_launchers();
  return innermost ? launchers[first_of(innermost)].name : NULL;
}

static bool is_set_but_not_to(const char *name, const char *value) {
  return hetra_config_text(name) && !hetra_config_is(hetra_config_text(name), value);
}

static hetra_status contradiction(const char *name, const char *other) {
  return HETRA_INVALID(
      "%s is %s but %s is %s, and nothing shows which launcher started this process; unset the "
      "other one's variables",
      name, hetra_config_text(name), other, hetra_config_text(other));
}

// Fails if one of the `rivals` gives another size. A job of several ranks may well run inside one
// of a single rank, or inside a step of Slurm's.
static hetra_status check_sizes(int chosen, int32_t size, launcher_set rivals) {
  for (int kind = 0; kind < LAUNCHER_COUNT; kind++) {
    int32_t other = size;
    if (contains(rivals, kind)) {
      HETRA_TRY(hetra_config_integer(launchers[kind].size, 1, INT32_MAX, &other));
    }
    if (other == size || other == 1 || (kind == SLURM && size > 1)) continue;
    return contradiction(launchers[chosen].size, launchers[kind].size);
  }
  return HETRA_OK;
}

// A variable that makes this process a rank other than `harmless`, or NULL. Slurm calls a batch
// script rank 0.
static const char *find_rank(const char *harmless) {
  for (int kind = 0; kind < LAUNCHER_COUNT; kind++) {
    const char *name = launchers[kind].rank;
    if (is_set_but_not_to(name, kind == SLURM ? "0" : harmless)) return name;
  }
  for (size_t i = 0; i < HETRA_COUNT_OF(other_ranks); i++) {
    if (is_set_but_not_to(other_ranks[i], harmless)) return other_ranks[i];
  }
  return NULL;
}

// Images and shells come with variables that say "rank 0 of 1", so those are believed only while no
// others say more.
static hetra_status check_choice(int chosen, int32_t size, launcher_set innermost) {
  bool is_bare = chosen == TORCHRUN && !hetra_config_text(launchers[TORCHRUN].job[0]);
  if (size > 1 || !(is_bare || chosen == SLURM)) return check_sizes(chosen, size, innermost);
  HETRA_TRY(check_sizes(chosen, size, present_launchers()));
  const char *rank = find_rank("0");
  return rank ? contradiction(launchers[chosen].size, rank) : HETRA_OK;
}

// ---- Which job

// MPICH's launcher names no job, but each job has its own, at the far end of PMI_FD. Not positive
// if there is none, or if it is in another PID namespace. A parent would not do: it may start two
// jobs.
static int32_t launching_process(void) {
  int32_t descriptor = -1;
  hetra_ignore(hetra_config_integer("PMI_FD", 0, INT32_MAX, &descriptor));
  return descriptor >= 0 ? hetra_socket_peer(descriptor) : -1;
}

static hetra_address within_text(hetra_address outer, const char *text) {
  return hetra_address_within(outer, text, text ? (size_t)hetra_config_length(text) : 0);
}

static hetra_address address_of(const launcher *kind) {
  const char *job = hetra_config_text("HETRA_JOB");
  hetra_address address = within_text(within_text((hetra_address){{1}}, kind->rank), job);
  // A HETRA_JOB that came with HETRA_WORLD_SIZE may name an outer job, which could start several.
  bool is_named = job && !hetra_config_text(launchers[HETRA].size);
  for (const char *const *name = kind->job; *name; name++) {
    address = within_text(address, hetra_config_text(*name));
    is_named |= hetra_config_text(*name) != NULL;
  }
  if (is_named) return address;
  int32_t process = launching_process();
  if (process <= 0) return (hetra_address){0};
  uint64_t identity = hetra_process_identity(process);
  return hetra_address_within(address, &identity, sizeof identity);
}

// ---- Which rank

static hetra_status read_rank_info(const launcher *kind, hetra_rank_info *info,
                                   const char **spread) {
  HETRA_TRY(hetra_config_integer(kind->size, 1, INT32_MAX, &info->size));
  if (!hetra_config_text(kind->rank)) {
    return HETRA_INVALID("%s is set but %s is not", kind->size, kind->rank);
  }
  HETRA_TRY(hetra_config_integer(kind->rank, 0, info->size - 1, &info->rank));
  int32_t local_size = info->size, hosts = 1;
  if (kind->local_size && hetra_config_text(kind->local_size)) {
    HETRA_TRY(hetra_config_integer(kind->local_size, 1, info->size, &local_size));
  } else if (kind->host_count) {
    HETRA_TRY(hetra_config_integer(kind->host_count, 1, INT32_MAX, &hosts));
  }
  if (local_size < info->size) *spread = kind->local_size;
  if (hosts > 1) *spread = kind->host_count;
  info->address = address_of(kind);
  return HETRA_OK;
}

hetra_status hetra_rank_info_from_launcher(hetra_rank_info *info, const char **spread) {
  *spread = NULL;
  *info = (hetra_rank_info){.size = 1};
  hetra_shortage_forget();
  launcher_set innermost = innermost_launchers();
  if (!innermost) {
    const char *rank = find_rank("");
    if (!rank) return HETRA_OK;
    return HETRA_INVALID(
        "%s is %s, but no variable that Hetra knows gives the job's size; set HETRA_RANK, "
        "HETRA_WORLD_SIZE and HETRA_JOB, or unset it",
        rank, hetra_config_text(rank));
  }
  HETRA_TRY(read_rank_info(&launchers[first_of(innermost)], info, spread));
  HETRA_TRY(hetra_shortage_report("cannot find out which launcher started this process"));
  return check_choice(first_of(innermost), info->size, innermost);
}
