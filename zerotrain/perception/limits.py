"""The most that the readers of pictures, scans and scenes take. docs/reference/limits.md lists the same figures."""

from zerotrain.inputs.untrusted import GIB, MIB, Limit

COCO_FILE = Limit("a COCO file", 16 * GIB)
PICTURE = Limit("a picture", 2 * GIB)
NUSCENES_TABLE = Limit("a nuScenes table", 8 * GIB)
SCAN = Limit("a lidar scan", 512 * MIB)
POINT_LABELS = Limit("a file of point labels", 128 * MIB)
BOX_FILE = Limit("a label or result file", 16 * MIB)
CALIBRATION = Limit("a calibration or road plane", 1 * MIB)
FRAME_LIST = Limit("a list of frames", 64 * MIB)
WAYMO_RECORD = Limit("a Waymo record", 32 * MIB)

# Map coordinates end near 1e7 metres. The square of this still fits float32.
MAX_NUMBER = 1e9

MAX_PIXELS = 2**27
# A picture's side, and a polygon's coordinate.
MAX_COORDINATE = 100_000
# In pixels, for all polygons of an object. pycocotools takes about 80 bytes for each.
MAX_OUTLINE = 2_000_000
MAX_OBJECTS_IN_PICTURE = 20_000
MAX_CATEGORIES = 100_000
MAX_CATEGORY_NAME = 1000

# Each of a frame's labels is compared with each of its detections.
MAX_LABELS = 2000
MAX_DETECTIONS = 10_000
MAX_SCORED_CLASSES = 500
MAX_TYPE_NAME = 100
# In characters. KITTI's longest lines have about 250.
MAX_LINE = 10_000
# In bytes, for a nuScenes token or a scenario's id, which become part of a file's name.
MAX_ID = 200

MAX_TRACKS = 10_000
MAX_TARGETS = 256
MAX_MAP_FEATURES = 20_000
MAX_LANE_METRES = 1_000_000
