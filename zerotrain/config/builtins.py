"""Short names for the `type` key. They are strings, so nothing is imported until a config asks for it."""

BUILTINS = {
    # Models
    "3dssd": "zerotrain.recipes.ssd3d:SSD3D",
    "e2ec": "zerotrain.recipes.e2ec:E2EC",
    "gpt": "zerotrain.recipes.gpt:GPT",
    "huggingface": "zerotrain.integrations.huggingface:HuggingFaceModel",
    "huggingface_dpo": "zerotrain.integrations.huggingface.dpo:DPO",
    "lsk3dnet": "zerotrain.recipes.lsk3dnet:LSK3DNet",
    "mmengine": "zerotrain.integrations.mmengine.model:MMEngineModel",
    "motion_transformer": "zerotrain.recipes.motion:MotionTransformer",
    "pointpillars": "zerotrain.recipes.pointpillars:PointPillars",
    # Data sets
    "coco_contours": "zerotrain.recipes.e2ec:CocoContours",
    "huggingface_chat": "zerotrain.integrations.huggingface.chat:Conversations",
    "huggingface_preferences": "zerotrain.integrations.huggingface.preferences:Preferences",
    "huggingface_text": "zerotrain.integrations.huggingface:TokenisedText",
    "kitti": "zerotrain.perception.datasets.kitti:Kitti",
    "lidar_folder": "zerotrain.perception.datasets.lidar_folder:LidarFolder",
    "mmengine_dataset": "zerotrain.integrations.mmengine.dataset:MMEngineDataset",
    "nuscenes_lidarseg": "zerotrain.recipes.lsk3dnet:NuScenesLidarseg",
    "semantickitti": "zerotrain.recipes.lsk3dnet:SemanticKitti",
    "synthetic_contours": "zerotrain.recipes.e2ec:SyntheticContours",
    "synthetic_kitti": "zerotrain.perception.datasets.kitti:SyntheticKitti",
    "synthetic_lidarseg": "zerotrain.recipes.lsk3dnet:SyntheticLidarseg",
    "synthetic_motion": "zerotrain.recipes.motion:SyntheticMotion",
    "synthetic_tokens": "zerotrain.recipes.gpt:SyntheticTokens",
    "text": "zerotrain.recipes.gpt:TextFile",
    "waymo_motion": "zerotrain.recipes.motion:WaymoMotion",
    # Samplers
    "class_balanced": "zerotrain.data.samplers:ClassBalanced",
    "grouped_by_size": "zerotrain.data.samplers:GroupedBySize",
    "weighted": "zerotrain.data.samplers:Weighted",
    # Metrics
    "coco_mask_ap": "zerotrain.perception.metrics.coco:MaskAP",
    "generated_text": "zerotrain.integrations.huggingface.text_metric:GeneratedText",
    "kitti_ap": "zerotrain.perception.metrics.kitti:KittiAP",
    "mmengine_metric": "zerotrain.integrations.mmengine.metric:MMEngineMetric",
    "motion_metrics": "zerotrain.perception.metrics.motion:MotionMetrics",
    "perplexity": "zerotrain.recipes.gpt:Perplexity",
    "segmentation_iou": "zerotrain.perception.metrics.segmentation:SegmentationIoU",
    # Schedules and hooks
    "deepspeed_schedule": "zerotrain.config.deepspeed_schedules:DeepSpeedSchedule",
    "huggingface_folder": "zerotrain.integrations.huggingface:PretrainedFolder",
    "mmengine_counters": "zerotrain.integrations.mmengine.counters:MMEngineCounters",
    "mmengine_decay": "zerotrain.integrations.mmengine.average:MMEngineDecay",
    "mmengine_sampler": "zerotrain.integrations.mmengine.sampler:MMEngineSampler",
    "mmengine_schedule": "zerotrain.integrations.mmengine.schedule:MMEngineSchedule",
    # Writers
    "mlflow": "zerotrain.integrations.trackers.mlflow:MlflowWriter",
    "wandb": "zerotrain.integrations.trackers.wandb:WandbWriter",
}
