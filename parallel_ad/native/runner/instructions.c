/* Runs the instructions of one task. Idle workers share the loop of a long one. */
#include "plan.h"

/* What generated code can call, through its last argument. backends/cpu/codegen/code.py has the order. */
typedef struct Host {
    bool (*must_stop)(struct Host *host);
    void (*complain)(PyObject *type, const char *format, long long a, long long b, long long c);
    Worker *worker;
    Job *job;
} Host;

static bool must_stop(Host *host) {
    in_runner = false; /* A signal's handler may run kernels, or another plan. */
    const bool stop = !may_go_on(host->worker, host->job);
    in_runner = true, failure.type = NULL;
    if (stop) report(PyExc_RuntimeError, "The call has failed already.");
    return stop;
}

static void complain(PyObject *type, const char *format, long long a, long long b, long long c) {
    report(type, format, a, b, c);
}

/* The axis that the form cuts has the length `part`. */
static void run_outer_axes(const Form *form, int axis, char *const *start, const npy_intp *sizes, npy_intp part) {
    const npy_intp *outer = form->outer + axis * (form->operands + 1);
    char *pointers[MAX_OPERANDS];
    for (npy_intp i = 0, length = axis == form->cut.axis ? part : outer[0]; i < length; i++) {
        /* Recomputed each time, since some of NumPy's loops advance the pointers they are given. */
        for (int k = 0; k < form->operands; k++) pointers[k] = start[k] + i * outer[1 + k];
        if (axis + 1 < form->outer_axes) run_outer_axes(form, axis + 1, pointers, sizes, part);
        else form->function(pointers, sizes, form->steps, form->data);
    }
}

typedef struct {
    const Form *form;
    char *const *pointers;
    Host *host;
} Instruction;

/* From one unit of the cut up to another. The last unit also has what is left over. */
static void run_units(const Instruction *step, npy_intp first, npy_intp stop, char *workspace) {
    const Form *form = step->form;
    const Cut *cut = &form->cut;
    const npy_intp part = (stop < cut->units ? stop * cut->unit : cut->length) - first * cut->unit;
    char *pointers[MAX_GENERATED_OPERANDS];
    npy_intp sizes[1 + MAX_CORE];
    for (int k = 0; k < form->operands; k++) pointers[k] = step->pointers[k] + first * cut->steps[k];
    if (workspace) pointers[form->operands - 1] = workspace;
    if (form->generated)
        return form->function(pointers, (npy_intp[]){part, form->sizes[1] + first * cut->unit}, NULL, step->host);
    memcpy(sizes, form->sizes, sizeof sizes);
    if (cut->axis == form->outer_axes) sizes[0] = part;
    if (form->outer_axes) run_outer_axes(form, 0, pointers, sizes, part);
    else form->function(pointers, sizes, form->steps, NULL);
}

static void run_piece(void *argument, Piece piece) {
    const Instruction *step = argument;
    const Cut *cut = &step->form->cut;
    const Range own = range_of(piece, cut->units, 1);
    char *workspace = NULL;
    if (piece.count > 1 && cut->workspace && !(workspace = thread_memory(FOR_KERNEL, cut->workspace)))
        return report_no_memory();
    if (!cut->has_totals) return run_units(step, own.start, own.stop, workspace);
    for (npy_intp unit = own.start; unit < own.stop && !failure.type; unit++) run_units(step, unit, unit + 1, workspace);
}

/* Another library's loop raises by taking the GIL and setting the exception of the thread that
   runs it. No other thread writes that field, so looking needs no GIL. */
static bool has_exception(const PyThreadState *thread) {
#if PY_VERSION_HEX >= 0x030C0000
    return thread->current_exception;
#else
    return thread->curexc_type;
#endif
}

bool run_native_task(const Plan *plan, const Task *task, char *const *bases,
                     const PyThreadState *thread, Worker *worker, Job *job) {
    char *scratch = thread_memory(FOR_TASK, plan->base_bytes[SCRATCH]);
    char *pointers[MAX_GENERATED_OPERANDS];
    Host host = {must_stop, complain, worker, job};
    Failure *const failed = &failure;
    in_runner = true, failed->type = NULL;
    if (!scratch) report_no_memory();
    for (const int64_t *code = plan->code + task->code_start, *end = plan->code + task->code_end;
         code < end && !failed->type && !has_exception(thread);) {
        const Form *form = &plan->forms[*code++];
        for (int k = 0; k < form->operands; k++, code++)
            pointers[k] = (BASE(*code) == SCRATCH ? scratch : bases[BASE(*code)]) + OFFSET(*code);
        if (form->empty) continue;
        /* SciPy's loops, which all take data, report whatever flags they find as their own. */
        if (form->data && fetestexcept(TROUBLES)) feclearexcept(TROUBLES);
        if (form->cut.units > 1) {
            const int pieces = pieces_for(form->cut.nanoseconds);
            share_pieces((int)MIN(pieces, form->cut.units), run_piece, &(Instruction){form, pointers, &host});
        } else if (form->outer_axes) run_outer_axes(form, 0, pointers, form->sizes, form->cut.length);
        else form->function(pointers, form->sizes, form->steps, form->generated ? &host : form->data);
    }
    in_runner = false;
    return !failed->type && !has_exception(thread);
}
