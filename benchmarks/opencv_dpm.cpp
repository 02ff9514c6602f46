// OpenCV's DPM cascade, which has no Python binding. Usage: opencv_dpm MODEL.xml ROWS COLUMNS ENLARGEMENT
// For each raw BGR frame on standard input, prints the CPU seconds that it took and how many boxes it found.
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <opencv2/dpm.hpp>
#include <opencv2/imgproc.hpp>

int main(int, char **arguments) {
    cv::setNumThreads(1);
    auto detector = cv::dpm::DPMDetector::create({arguments[1]});
    cv::Mat frame(std::atoi(arguments[2]), std::atoi(arguments[3]), CV_8UC3);
    const double enlargement = std::atof(arguments[4]);
    while (std::fread(frame.data, frame.total() * 3, 1, stdin) == 1) {
        const std::clock_t start = std::clock();
        cv::Mat enlarged;
        cv::resize(frame, enlarged, {}, enlargement, enlargement);
        std::vector<cv::dpm::DPMDetector::ObjectDetection> found;
        detector->detect(enlarged, found);
        std::printf("%f %zu\n", double(std::clock() - start) / CLOCKS_PER_SEC, found.size());
        std::fflush(stdout);
    }
}
