/* Trains networks, and rounds their exponents and weights. trainer.py is the same in NumPy.

   It follows vectors.h, levenberg_marquardt.h and what native_trainer.py writes: the constants, the vector functions,
   and VALUES and DERIVATIVES, which have a case for each function. A network is a row of doubles: the number of nodes;
   for each node its function, sign and number of terms; for each term its weight, mode and number of factors; for each
   factor its source (a column, or a node counted on from the columns), power, parity and freedom. */
#include <stdlib.h>

/* The user's operators are computed by Python: `call` and `release` are PyObject_CallNoArgs and Py_DecRef. A function
   reads its arguments from `arguments`, and writes to `values`. Each has the rows, and then the rows again for each
   argument, with that argument nudged. */
typedef struct {
    void *(*call)(void *), (*release)(void *), **functions;
    double *arguments, *values;
    long has_raised;
} Operators;

typedef struct {
    /* `rows` is a multiple of the vector's length. The rows after `real_rows` have no weight. */
    long rows, real_rows, columns, open_count;
    const double *logs, *signs, *centres, *goal, *weights, *multiplier;
    const long *column_signs, *open;
    double asinh_scale, unit, floor, column_cost;
} Table;

/* A term is `scale` * `product`, and `product` is `sign` * exp(`offset` + the sum of power * (log - centre)).
   Centring keeps a change of an exponent from changing the term's typical size. */
typedef struct { int source, odd, free; double power, centre, evaluated; } Factor;
typedef struct { int first, end, mode, free, node; double scale, sign, offset; V *product; } Term;
typedef struct { int function, first, end, sign, changed; V *sum, *value, *log, *signs, *adjoint; } Node;
typedef struct {
    int nodes, terms, factors;
    Node node[MOST_NODES];
    Term term[MOST_TERMS];
    Factor factor[MOST_FACTORS];
} Network;
typedef struct { double *value; int *free, term, factor; } Parameter;
typedef struct {
    const Table *table;
    Operators *operators;
    int vectors, size;
    Network net;
    Parameter parameter[MOST_PARAMETERS];
    double evaluated[MOST_TERMS], *residuals, *workspace;
} Trainer;

#define EACH for (int i = 0, vectors = t->vectors; i < vectors; i++)
#define FACTORS(term) for (Factor *f = t->net.factor + (term)->first; f < t->net.factor + (term)->end; f++)
#define TERMS(node) for (Term *term = t->net.term + (node)->first; term < t->net.term + (node)->end; term++)
#define AT(array) ((Unaligned *)(array))[i]
#define NUDGE 1e-7
#define CLIP(s) BLEND(v_fabs(s) > 1, v_copysign(ALL(1), s), s)
#define STEP(s) BLEND(s > 0, ALL(1), 0 * s)
#define ARC(s) BLEND(v_fabs(s) < 1, 1 / v_sqrt(1 - s * s), ALL(0))
#define CASE(code, target, expression) case code: EACH { V s = node->sum[i], v = node->value[i]; target expression; } break;

INLINE V flushed_exp(V x) { M tiny = x < -700; return BLEND(tiny, ALL(0), v_exp(BLEND(tiny, ALL(0), x))); }

INLINE Node *node_of(Trainer *t, int source) { return source < t->table->columns ? 0 : t->net.node + source - t->table->columns; }

INLINE const double *logs_of(Trainer *t, int source) {
    return node_of(t, source) ? (double *)node_of(t, source)->log : t->table->logs + source * t->table->rows;
}

INLINE int sign_of(Trainer *t, int source) { return node_of(t, source) ? node_of(t, source)->sign : t->table->column_signs[source]; }

static double mean_log(Trainer *t, int source) {
    if (!node_of(t, source)) return t->table->centres[source];
    const double *logs = logs_of(t, source);
    double sum = 0, count = 0;
    for (int row = 0; row < t->table->real_rows; row++)
        if (logs[row] > LOG_OF_ZERO / 100) sum += logs[row], count++;
    return count ? sum / count : 0;
}

static double weight_of(Trainer *t, Term *term) {
    double offset = term->offset;
    FACTORS(term) offset -= f->power * f->centre;
    return term->scale * term->sign * exp(offset);
}

static void multiply(Trainer *t, Term *term) {
    V *product = term->product;
    double offset = term->offset, sign = term->sign;
    FACTORS(term) offset -= f->power * f->centre, f->evaluated = f->power;
    EACH product[i] = ALL(offset);
    FACTORS(term) {
        const double *logs = logs_of(t, f->source), power = f->power;
        if (power) EACH product[i] += power * AT(logs);
    }
    EACH product[i] = sign * flushed_exp(product[i]);
    FACTORS(term) {
        if (!f->odd || sign_of(t, f->source) == 1) continue;
        const Node *node = node_of(t, f->source);
        const double *signs = node ? (double *)node->signs : t->table->signs + f->source * t->table->rows;
        EACH product[i] *= AT(signs);
    }
}

/* Each term holds one argument. Its product is replaced by the derivative by that argument's logarithm, which is what
   the chain rule in `jacobian_at` multiplies by. After an exception, such as Ctrl-C's, all values are NaN. */
static void call_operator(Trainer *t, Node *node) {
    Operators *operators = t->operators;
    const long rows = t->table->rows, count = node->end - node->first;
    double *out = operators->arguments;
    for (int k = 0; k < count; k++) {
        const V *argument = node_of(t, t->net.factor[t->net.term[node->first + k].first].source)->value;
        for (int copy = 0; copy <= count; copy++, out += rows) EACH AT(out) = argument[i] * (copy == k + 1 ? 1 + NUDGE : 1);
    }
    void *result = operators->has_raised ? 0 : operators->call(operators->functions[node->function - BUILT_IN]);
    if (result) operators->release(result);
    operators->has_raised = !result;
    const double *values = operators->values;
    EACH node->value[i] = result ? AT(values) : ALL(NAN);
    TERMS(node) {
        values += rows;
        EACH {
            V slope = (AT(values) - node->value[i]) / NUDGE;
            term->product[i] = BLEND(slope - slope == 0, slope, ALL(0));
        }
    }
}

static void apply(Trainer *t, Node *node) {
    V *sum = node->sum;
    EACH sum[i] = ALL(0);
    TERMS(node) {
        const V *product = term->product;
        const double scale = t->evaluated[term - t->net.term] = term->scale;
        if (scale) EACH sum[i] += scale * product[i];
    }
    if (node == t->net.node + t->net.nodes - 1) return;
    if (node->function == EXP) {
        EACH node->log[i] = sum[i];
        node->sign = 1;
        return;
    }
    if (node->function >= BUILT_IN) call_operator(t, node);
    switch (node->function) { VALUES }
    M below = {0}, above = {0};
    EACH {
        V value = node->value[i];
        below |= value < 0, above |= value > 0;
        node->signs[i] = v_copysign(ALL(1), value);
        node->log[i] = BLEND(value == 0, ALL(LOG_OF_ZERO), v_log(v_fabs(value)));
    }
    long negative = 0, positive = 0;
    EACH_LANE negative |= below[lane], positive |= above[lane];
    node->sign = !negative ? 1 : !positive ? -1 : 0;
}

/* The sum of squared residuals. Only what a changed number reaches is computed again, unless `afresh`. */
static double forward(Trainer *t, double *residuals, int afresh) {
    Node *node = t->net.node;
    for (; node < t->net.node + t->net.nodes; node++) {
        node->changed = afresh;
        TERMS(node) {
            int changed = afresh;
            FACTORS(term) changed |= f->power != f->evaluated || (node_of(t, f->source) && node_of(t, f->source)->changed);
            if (changed) multiply(t, term);
            node->changed |= changed || term->scale != t->evaluated[term - t->net.term];
        }
        if (node->changed) apply(t, node);
    }
    const Table *table = t->table;
    const int linear = isinf(table->asinh_scale);
    const double inverse = 1 / (linear ? table->unit : table->asinh_scale);
    V squares = ALL(0);
    node--;
    EACH {
        V z = node->sum[i] * AT(table->multiplier) * inverse, root = ALL(1);
        if (!linear) root = v_sqrt(z * z + 1), z = v_copysign(v_log(v_fabs(z) + root), z);
        node->value[i] = root;
        V residual = AT(residuals) = AT(table->weights) * (z - AT(table->goal));
        squares += residual * residual;
    }
    double cost = 0;
    EACH_LANE cost += squares[lane];
    return cost;
}

static void residuals_at(void *context, const double *x, double *out) {
    Trainer *t = context;
    for (int k = 0; k < t->size; k++) *t->parameter[k].value = x[k];
    forward(t, out, 0);
}

static void jacobian_at(void *context, const double *x, double *out) {
    Trainer *t = context;
    const Table *table = t->table;
    Node *root = t->net.node + t->net.nodes - 1;
    const double inverse = 1 / (isinf(table->asinh_scale) ? table->unit : table->asinh_scale);
    for (Node *node = t->net.node; node < root; node++) EACH node->adjoint[i] = ALL(0);
    EACH root->adjoint[i] = AT(table->weights) * AT(table->multiplier) * inverse / root->value[i];
    for (Node *node = root; node >= t->net.node; node--) {
        V *adjoint = node->adjoint;
        if (node < root && node->function != EXP) {
            switch (node->function) { DERIVATIVES }
            EACH adjoint[i] = BLEND(node->value[i] == 0, ALL(0), adjoint[i] / node->value[i]);
        }
        TERMS(node) FACTORS(term) {
            Node *below = node_of(t, f->source);
            const double power = f->power * term->scale;
            if (below && power) EACH below->adjoint[i] += power * adjoint[i] * term->product[i];
        }
    }
    for (int k = 0; k < t->size; k++, out += table->rows) {
        const Term *term = t->net.term + t->parameter[k].term;
        const V *adjoint = t->net.node[term->node].adjoint, *product = term->product;
        if (t->parameter[k].factor < 0) {
            EACH AT(out) = adjoint[i] * product[i];
            continue;
        }
        const Factor *f = t->net.factor + t->parameter[k].factor;
        const double *logs = logs_of(t, f->source), centre = f->centre, scale = term->scale;
        EACH AT(out) = adjoint[i] * product[i] * scale * (AT(logs) - centre);
    }
}

/* Trains the free weights, and the free exponents of the nodes from `first` on. Leaves J'J at the start of the workspace. */
static double descend(Trainer *t, int first, int steps, double tolerance) {
    double x[MOST_PARAMETERS];
    t->size = 0;
    for (int k = 0; k < t->net.terms; k++) {
        Term *term = t->net.term + k;
        if (term->free) t->parameter[t->size++] = (Parameter){&term->scale, &term->free, k, -1};
        FACTORS(term) if (f->free && term->node >= first) t->parameter[t->size++] = (Parameter){&f->power, &f->free, k, f - t->net.factor};
    }
    for (int k = 0; k < t->size; k++) x[k] = *t->parameter[k].value;
    lm_problem problem = {t->size, t->table->rows, residuals_at, jacobian_at, t, 0, 0, steps, tolerance, 1e-7 * t->table->floor};
    lm_result result = lm_solve(&problem, x, t->workspace);
    for (int k = 0; k < t->size; k++) *t->parameter[k].value = x[k];
    return result.status == LM_NOT_FINITE ? INFINITY : result.cost;
}

/* Reads a network and evaluates it. Returns its number of parameters, or -1 if it is too large. */
static int load(Trainer *t, const double *in, int inner_mode, int root_mode, V *memory) {
    Network *net = &t->net;
    int size = 0;
    net->nodes = *in++, net->terms = net->factors = 0;
    if (net->nodes > MOST_NODES) return -1;
    for (int n = 0; n < net->nodes; n++, memory += 5 * t->vectors) {
        const int length = t->vectors, count = in[2];
        Node *node = net->node + n;
        *node = (Node){in[0], net->terms, net->terms + count, 0, 0, memory, memory + length, memory + 2 * length,
                       memory + 3 * length, memory + 4 * length};
        in += 3;
        if ((net->terms += count) > MOST_TERMS) return -1;
        TERMS(node) {
            const int factors = in[2], mode = (int)in[1] | ((int)in[1] & PIVOT ? 0 : n == net->nodes - 1 ? root_mode : inner_mode);
            if (net->factors + factors + t->table->open_count > MOST_FACTORS) return -1;
            *term = (Term){net->factors, net->factors + factors, mode, mode & FREE, n, in[0] != 0, copysign(1, in[0]),
                           in[0] ? log(fabs(in[0])) : 0, memory + 5 * length};
            memory += length, in += 3;
            FACTORS(term) {
                *f = (Factor){in[0], in[2], in[3], in[1]};
                in += 4;
                Node *below = node_of(t, f->source);
                int is_open = below ? 0 : t->table->column_signs[f->source] != 0;
                for (int k = 0; k < t->table->open_count; k++) is_open |= f->source == t->table->open[k];
                f->free |= (mode & LOOSE && !(below && below->function == EXP)) || (mode & WIDE && is_open);
            }
            for (int k = 0; mode & WIDE && k < t->table->open_count; k++) {
                int present = 0;
                FACTORS(term) present |= f->source == t->table->open[k];
                if (!present) net->factor[term->end++] = (Factor){t->table->open[k], 0, 1, 0};
            }
            net->factors = term->end;
            size += term->free;
            FACTORS(term) {
                size += f->free;
                if (term->free) f->centre = mean_log(t, f->source);
                if (!(mode & TYPICAL)) term->offset += f->power * f->centre;
            }
            multiply(t, term);
            if (mode & TYPICAL) {
                double votes = 0;
                for (int row = 0; row < t->table->real_rows; row++) votes += copysign(1, ((double *)term->product)[row]);
                if (votes * term->sign < 0) term->scale = -1;
            }
        }
        apply(t, node);
    }
    return size > MOST_PARAMETERS ? -1 : size;
}

static void store(Trainer *t, double *out) {
    *out++ = t->net.nodes;
    for (Node *node = t->net.node; node < t->net.node + t->net.nodes; node++) {
        *out++ = node->function, *out++ = node->sign, *out++ = node->end - node->first;
        TERMS(node) {
            double *count = out + 2;
            *out++ = weight_of(t, term), *out++ = term->free | (term->mode & PIVOT), *out++ = 0;
            FACTORS(term)
                if (f->power || f->odd || f->free) *out++ = f->source, *out++ = f->power, *out++ = f->odd, *out++ = f->free, ++*count;
        }
    }
}
