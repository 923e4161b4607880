/* Loops and branches: a task that runs other plans, on parts of the arrays of its own. */
#include "plan.h"

static int read_parts(Control *control, PyObject *parts) {
    const Py_ssize_t count = PyTuple_GET_SIZE(parts);
    if (count != 1 + control->branches) return refuse("wrong number of parts");
    control->owner = Py_NewRef(parts);
    for (Part *part = control->parts; control->part_count < count; control->part_count++, part++) {
        PyObject *description = PyTuple_GET_ITEM(parts, control->part_count);
        if (!PyTuple_Check(description) ||
            !PyArg_ParseTuple(description, "O!pO", &PlanType, &part->plan, &part->parallel, &part->tag))
            return refuse("not a part");
        if (part->plan->base_count != control->slot_count + 1) return refuse("one slot for each array");
    }
    return 0;
}

/* Proves that at every step, the slot is within its array and holds what each part expects. */
static int check_slot(Plan *plan, const Control *control, Py_ssize_t k) {
    const Slot *slot = &control->slots[k];
    const int64_t base = BASE(slot->operand), offset = OFFSET(slot->operand);
    const bool swaps = slot->partner != k, counts = k == control->counter;
    int64_t span = 0;
    if (base == SCRATCH || base >= plan->base_count || slot->bytes < 0 || slot->bytes > MAX_BYTES ||
        slot->partner < 0 || slot->partner >= control->slot_count)
        return refuse("bad slot");
    const Slot *partner = &control->slots[slot->partner];
    if (partner->partner != k || partner->bytes != slot->bytes)
        return refuse("slots that swap must match");
    if (slot->step && (swaps || counts || k == control->flag || control->limit < 1 ||
                       __builtin_mul_overflow(control->limit - 1, slot->step, &span) ||
                       span > MAX_BYTES || span < -MAX_BYTES))
        return refuse("bad step");
    if (slot->bytes &&
        (offset + MIN(span, 0) < 0 || offset - MIN(-span, 0) + slot->bytes > plan->base_bytes[base]))
        return refuse("a slot is out of bounds");
    int64_t alignment = counts ? sizeof(int64_t) : 1;
    if (slot->bytes < (counts ? alignment : k == control->flag)) return refuse("a slot is too small");
    plan->written[base] |= swaps || counts;
    for (const Part *part = control->parts; part < control->parts + control->part_count; part++) {
        if (part->plan->base_bytes[k + 1] > slot->bytes) return refuse("a slot is too small");
        alignment = MAX(alignment, part->plan->alignment[k + 1]);
        alignment = MAX(alignment, part->plan->alignment[slot->partner + 1]);
        plan->written[base] |= part->plan->written[k + 1];
    }
    plan->alignment[base] = MAX(plan->alignment[base], alignment);
    return offset % alignment || slot->step % alignment ? refuse("a slot is not aligned") : 0;
}

int read_control(Plan *plan, Control *control, PyObject *description) {
    PyObject *parts, *slots;
    Py_ssize_t numbers;
    if (!PyTuple_Check(description) ||
        !PyArg_ParseTuple(description, "pLnnO!O", &control->branches, &control->limit, &control->flag,
                          &control->counter, &PyTuple_Type, &parts, &slots) ||
        !(control->slots = (Slot *)integers(slots, &numbers)))
        return refuse("not a control");
    control->slot_count = numbers / (sizeof(Slot) / sizeof(int64_t));
    if (control->flag >= control->slot_count || control->counter >= control->slot_count ||
        (control->flag < 0 && (control->branches || control->limit < 0)))
        return refuse("bad flag");
    if (read_parts(control, parts) < 0) return -1;
    for (Py_ssize_t k = 0; k < control->slot_count; k++)
        if (check_slot(plan, control, k) < 0) return -1;
    return 0;
}

void free_control(Control *control) {
    PyMem_RawFree(control->slots);
    Py_XDECREF(control->owner);
}

static void repeat(Worker *worker, Job *job, const Control *control, char **bases) {
    char **slots = bases + 1;
    int64_t count = 0;
    for (; control->flag < 0 ? count < control->limit : *slots[control->flag]; count++) {
        if (count == control->limit) {
            in_runner = true;
            /* transforms/while_loop.py says the same. */
            report(PyExc_RuntimeError,
                   "while_loop would go on after max_steps=%lld. Raise that, or check keep_going.",
                   (long long)count);
            in_runner = false;
            return fail_natively(worker, job);
        }
        if (!run_part(worker, job, control->parts, bases)) return;
        if (count % 16 == 15 && !may_go_on(worker, job)) return;
        for (Py_ssize_t k = 0; k < control->slot_count; k++) {
            const Slot *slot = &control->slots[k];
            if (slot->partner > k) {
                char *own = slots[k];
                slots[k] = slots[slot->partner], slots[slot->partner] = own;
            } else if (count + 1 < control->limit)
                slots[k] += slot->step;
        }
    }
    /* The last values belong in the first of each pair. */
    for (Py_ssize_t k = 0; count % 2 && k < control->slot_count; k++)
        if (control->slots[k].partner > k)
            memmove(slots[control->slots[k].partner], slots[k], control->slots[k].bytes);
    if (control->counter >= 0) *(int64_t *)slots[control->counter] = count;
}

void run_control(Worker *worker, Job *job, const Control *control, char *const *outer) {
    char *few[64], **bases = few;
    if (control->slot_count >= 64 && !(bases = malloc((control->slot_count + 1) * sizeof *bases))) {
        in_runner = true, report_no_memory(), in_runner = false;
        return fail_natively(worker, job);
    }
    for (Py_ssize_t k = 0; k < control->slot_count; k++)
        bases[k + 1] = outer[BASE(control->slots[k].operand)] + OFFSET(control->slots[k].operand);
    if (control->branches) run_part(worker, job, &control->parts[!*bases[control->flag + 1]], bases);
    else repeat(worker, job, control, bases);
    if (bases != few) free(bases);
}
