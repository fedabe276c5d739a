// Asks Debian's libdarknet for its answers:  oracle COMMAND OUT ARGUMENTS...
// Floats come from standard input and go to the file OUT, since the library prints freely.
#include <darknet.h>

void fill_truth_region(char*, float*, int, int, int, float, float, float, float);
void distort_image(image, float, float, float);

static FILE* out;
static void put(const float* values, size_t count) { fwrite(values, sizeof(float), count, out); }
static void get(float* values, size_t count) {
    if (fread(values, sizeof(float), count, stdin) != count) exit(3);
}

static network* open_network(char** paths) {
    network* net = parse_network_cfg(paths[0]);
    load_weights(net, paths[1]);
    net->workspace = calloc(1 << 27, sizeof(float));  // [local] reserves too little
    net->delta = calloc(net->batch * net->inputs, sizeof(float));  // some first layers write their input's
    return net;
}

static network* infer(char** paths) {
    network* net = open_network(paths);
    get(net->input, net->batch * net->inputs);
    net->train = 0, net->truth = 0;
    forward_network(net);
    return net;
}

static image get_image(char** size) {
    image picture = make_image(atoi(size[0]), atoi(size[1]), 3);
    get(picture.data, picture.w * picture.h * 3);
    return picture;
}

int main(int argc, char** argv) {
    char *command = argv[1], **rest = argv + 3;
    out = fopen(argv[2], "wb");
    if (!strcmp(command, "layers")) {  // CFG WEIGHTS: every layer's output
        network* net = infer(rest);
        for (int i = 0; i < net->n; ++i) put(net->layers[i].output, net->batch * net->layers[i].outputs);
    } else if (!strcmp(command, "boxes")) {  // CFG WEIGHTS THRESH NMS W H: each box, then its scores
        network* net = infer(rest);
        int count, classes = net->layers[net->n - 1].classes;
        detection* found = get_network_boxes(net, atoi(rest[4]), atoi(rest[5]), atof(rest[2]), 0, 0, 1, &count);
        do_nms_sort(found, count, classes, atof(rest[3]));
        for (int i = 0; i < count; ++i) put(&found[i].bbox.x, 4), put(found[i].prob, classes);
    } else if (!strcmp(command, "letterbox")) {  // W H NEW_W NEW_H
        image boxed = letterbox_image(get_image(rest), atoi(rest[2]), atoi(rest[3]));
        put(boxed.data, boxed.w * boxed.h * 3);
    } else if (!strcmp(command, "train")) {  // CFG WEIGHTS PASSES SAVED: each pass's delta at the head
        network* net = open_network(rest);
        layer head = net->layers[net->n - 1];
        for (int pass = 0; pass < atoi(rest[2]); ++pass) {
            get(net->input, net->batch * net->inputs);
            get(net->truth, net->batch * net->truths);
            train_network_datum(net);
            put(head.delta, net->batch * head.outputs);
        }
        save_weights(net, rest[3]);
    } else if (!strcmp(command, "rates")) {  // CFG STEPS
        network* net = parse_network_cfg(rest[0]);
        for (int step = 1; step <= atoi(rest[1]); ++step) {
            *net->seen = step * net->batch * net->subdivisions;
            float rate = get_current_rate(net);
            put(&rate, 1);
        }
    } else if (!strcmp(command, "resize")) {  // W H NEW_W NEW_H
        image resized = resize_image(get_image(rest), atoi(rest[2]), atoi(rest[3]));
        put(resized.data, resized.w * resized.h * 3);
    } else if (!strcmp(command, "distort")) {  // W H HUE SATURATION EXPOSURE
        image picture = get_image(rest);
        distort_image(picture, atof(rest[2]), atof(rest[3]), atof(rest[4]));
        put(picture.data, picture.w * picture.h * 3);
    } else if (!strcmp(command, "truth")) {  // IMAGE CLASSES SIDE
        int classes = atoi(rest[1]), side = atoi(rest[2]), count = side * side * (5 + classes);
        float* truth = calloc(count, sizeof(float));
        fill_truth_region(rest[0], truth, classes, side, 0, 0, 0, 1, 1);
        put(truth, count);
    } else {
        return 2;
    }
    return fclose(out);
}
