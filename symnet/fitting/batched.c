/* Many least-squares problems of one formula, solved one after another by levenberg_marquardt.h, which precedes this
   file. The formula comes as a kernel that writes its values and their derivatives. Threads may share a job. */
#include <stdlib.h>

typedef long long integer;

typedef struct {
    void (*kernel)(long long vectors, double *const *columns, void *scratch);
    integer lanes, scratch, reads, size, outputs, rows, max_steps;
    /* For each column that the kernel reads: -1 if it is data, and otherwise the number of a parameter. */
    const integer *sources;
    /* For each column of data, its values; and how far apart data sets lie in it, which is 0 for one number. */
    const double *const *data;
    const integer *strides;
    const double *target, *weights; /* (data sets, outputs, rows). `weights` may be NULL. */
    const integer *which;           /* The data set of each problem. */
    const double *lower, *upper;    /* (problems, size), or NULL. */
    const double *linear;           /* If not NULL, only the parameters that it marks are solved for, in one step. */
    double *x, *cost, *normal;
    integer *status, *steps;
    double tolerance;
} job;

/* Rows are padded to whole vectors by repeating the last, with a weight of 0. */
typedef struct {
    const job *job;
    integer padded, length;
    double **columns, *results, *target, *weights;
    void *scratch;
    int zeroed;
} problem;

#define AT(array, i) (*(lm_vector *)((array) + (i)))
typedef integer mask __attribute__((vector_size(sizeof(lm_vector))));

static void residuals(void *context, const double *x, double *out) {
    const problem *p = context;
    const job *j = p->job;
    for (integer read = 0; read < j->reads; read++)
        if (j->sources[read] >= 0)
            for (integer lane = 0; lane < j->lanes; lane += LM_LANES) AT(p->columns[read], lane) = x[j->sources[read]] - (lm_vector){0};
    j->kernel(p->padded / j->lanes, p->columns, p->scratch);
    const double *values = p->results, *target = p->target, *weights = p->weights;
    /* A value of weight 0 does not count, even if it is not finite. */
    for (integer i = 0, length = p->length; i < length; i += LM_LANES)
        AT(out, i) = (lm_vector)((mask)((AT(values, i) - AT(target, i)) * AT(weights, i)) & (AT(weights, i) != 0));
}

/* A derivative that is not finite, where the value is, comes from 0 times infinity. It is most often 0. */
static void jacobian(void *context, const double *x, double *out) {
    problem *p = context;
    const double *derivatives = p->results, *weights = p->weights;
    const integer length = p->length;
    mask all_finite = ~(mask){0};
    for (integer column = p->job->size; column--; out += length) {
        derivatives += length;
        for (integer i = 0; i < length; i += LM_LANES) {
            lm_vector derivative = AT(derivatives, i) * AT(weights, i);
            mask finite = derivative - derivative == 0;
            all_finite &= finite;
            AT(out, i) = (lm_vector)((mask)derivative & finite);
        }
    }
    p->zeroed = 0;
    for (int lane = 0; lane < LM_LANES; lane++) p->zeroed |= !all_finite[lane];
}

static void pad(double *to, const double *from, integer rows, integer padded, double filler) {
    memcpy(to, from, sizeof(double) * rows);
    for (integer i = rows; i < padded; i++) to[i] = filler;
}

static void load(problem *p, integer set) {
    const job *j = p->job;
    for (integer read = 0; read < j->reads; read++) {
        if (j->sources[read] >= 0 || !j->strides[read]) continue;
        const double *column = j->data[read] + set * j->strides[read];
        pad(p->columns[read], column, j->rows, p->padded, column[j->rows - 1]);
    }
    for (integer output = 0; output < j->outputs; output++) {
        integer from = (set * j->outputs + output) * j->rows;
        pad(p->target + output * p->padded, j->target + from, j->rows, p->padded, 0);
        if (j->weights) pad(p->weights + output * p->padded, j->weights + from, j->rows, p->padded, 0);
    }
}

static lm_result solve_linear(const lm_problem *lm, const double *linear, double *x, double *workspace) {
    const int size = lm->size, rows = lm->rows;
    double *normal = workspace, *factor = normal + size * size, *gradient = factor + size * size;
    double *scale = gradient + size, *step = scale + size, *derivatives = step + size, *errors = derivatives + (size_t)size * rows;
    for (int i = 0; i < size; i++) x[i] = linear[i] ? 0 : x[i];
    residuals(lm->context, x, errors);
    jacobian(lm->context, x, derivatives);
    for (int i = 0; i < size; i++) {
        const double *column = derivatives + (size_t)i * rows;
        for (int k = 0; k <= i; k++)
            normal[i * size + k] = normal[k * size + i] = linear[i] && linear[k] ? lm_dot(column, derivatives + (size_t)k * rows, rows) : 0;
        gradient[i] = linear[i] ? lm_dot(column, errors, rows) : 0;
        scale[i] = normal[i * size + i];
    }
    int solved = lm_step(size, normal, gradient, scale, 1e-13, factor, step);
    for (int i = 0; i < size; i++) {
        if (linear[i] && solved) x[i] = step[i];
        if (lm->lower) x[i] = fmin(fmax(x[i], lm->lower[i]), lm->upper[i]);
    }
    residuals(lm->context, x, errors);
    return (lm_result){LM_STEP_LIMIT, 1, lm_dot(errors, errors, rows)};
}

/* Solves the problems from `first` up to `last`. Returns 0 if there is no memory. A status has 8 added if the last
   Jacobian had derivatives set to 0. */
int solve(const job *j, integer first, integer last) {
    const integer size = j->size, padded = (j->rows + j->lanes - 1) / j->lanes * j->lanes, length = j->outputs * padded;
    const integer writes = (1 + size) * j->outputs, doubles = j->scratch * j->lanes + (j->reads + writes) * padded + 2 * length;
    /* Windows has no aligned_alloc. */
    char *block = malloc(sizeof(double) * (doubles + LM_WORKSPACE(size, length)) + 128);
    double *memory = (double *)(((size_t)block + 63) / 64 * 64);
    double **columns = malloc(sizeof(double *) * (j->reads + writes));
    int has_memory = block && columns;
    if (has_memory) {
        for (integer i = 0; i < j->reads + writes; i++) columns[i] = memory + j->scratch * j->lanes + i * padded;
        double *results = columns[j->reads], *target = results + writes * padded, *workspace = memory + doubles;
        problem p = {j, padded, length, columns, results, target, target + length, memory, 0};
        for (integer i = 0; i < length; i++) p.weights[i] = i % padded < j->rows;
        for (integer read = 0; read < j->reads; read++)
            if (j->sources[read] < 0 && !j->strides[read]) pad(columns[read], j->data[read], 1, padded, *j->data[read]);

        for (integer k = first; k < last; k++) {
            if (k == first || j->which[k] != j->which[k - 1]) load(&p, j->which[k]);
            const double *lower = j->lower ? j->lower + k * size : NULL, *upper = j->lower ? j->upper + k * size : NULL;
            lm_problem lm = {.size = size, .rows = length, .residuals = residuals, .jacobian = jacobian, .context = &p,
                             .lower = lower, .upper = upper, .max_steps = j->max_steps, .tolerance = j->tolerance};
            double *x = j->x + k * size;
            lm_result result = j->linear ? solve_linear(&lm, j->linear, x, workspace) : lm_solve(&lm, x, workspace);
            j->cost[k] = result.cost, j->status[k] = result.status + 8 * p.zeroed, j->steps[k] = result.steps;
            memcpy(j->normal + k * size * size, workspace, sizeof(double) * size * size);
        }
    }
    free(block), free(columns);
    return has_memory;
}
