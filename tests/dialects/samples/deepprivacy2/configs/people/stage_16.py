import torch
from dp2.data.utils import get_coco_keypoints
from dp2.discriminator.projected_gan import ProjectedDiscriminator
from dp2.discriminator.projected_gan.feature_nets import _make_resnet50_clip
from dp2.discriminator.projected_gan.vit import _make_vit_timm
from dp2.generator.base import SG2StyleNet
from dp2.generator.triagan import TriaGAN
from dp2.loss.projected_gan_loss import ProjectedGANLoss
from tops.config import LazyCall as L

from ..defaults import EMA, G_optim, common, train
from .crops import data

data.imsize = (16, 8)
train.update(batch_size=4, max_images_to_train=8)
generator = L(TriaGAN)(
    imsize="${data.imsize}",
    dim=4,
    dim_mults=[1, 1],
    num_resnet_blocks=1,
    z_channels=6,
    w_dim=8,
    use_maskrcnn_mask=True,
    input_joint=True,
    input_keypoints=True,
    input_keypoint_indices=list(range(len(get_coco_keypoints()))),
    style_net=L(SG2StyleNet)(z_dim="${generator.z_channels}", w_dim="${generator.w_dim}"),
)
vit = L(_make_vit_timm)(
    model_name="vit_base_patch16_224", weight_path="weights/dino_vitbase16_pretrain.pth"
)
discriminator = L(ProjectedDiscriminator)(
    backbones=[
        {"backbone_cfg": vit, "interp_size": (96, 48)},
        {"backbone_cfg": L(_make_resnet50_clip)(), "interp_size": None},
    ],
    diffaug_policy=["color"],
)
loss_fnc = L(ProjectedGANLoss)(aug_fade_kimg=900, blur_init_sigma=2, loss_type="masked-hinge")
D_optim = L(torch.optim.Adam)(lr=0.001)
