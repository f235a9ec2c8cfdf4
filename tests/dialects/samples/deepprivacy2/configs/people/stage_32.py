from .stage_16 import EMA, D_optim, G_optim, common, data, discriminator, generator, loss_fnc, train

data.imsize = (32, 16)
generator.update(dim=2, dim_mults=[1, 2, 2])
train.generator_init_cfg = "configs/people/stage_16.py"
